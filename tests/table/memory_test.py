"""A table goes with its last reference, and a save needs little room."""

import gc
import json
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import mxrec
from tests.helpers import numbered_layer, run_python

MEASURING = """
    import ctypes, gc, json, os, re, sys
    import keras, numpy as np, mxrec
    from tests.helpers import on_disk, sgd_layer
    gc.freeze()
    gc.set_threshold(700)  # as users have it: see tests/startup

    def status(name):
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        return 1024 * int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

    def filled(count, **arguments):
        layer = sgd_layer(64, **arguments)
        for keys in np.arange(count).reshape(-1, 4096):
            layer.table.assign(keys, np.ones((4096, 64), np.float32))
        return layer
"""


def measured(code, *arguments):
    return json.loads(run_python(MEASURING + code, *arguments).stdout)


@pytest.mark.slow
def test_memory_and_open_files_stay_flat_over_50_models(tmp_path):
    code = """
    def fit_and_drop():
        features = {"a": filled(2**15), "b": filled(2**12, **on_disk(sys.argv[1], 64))}
        ids = keras.Input((), dtype="int64")
        found = mxrec.SparseEmbeddingCollection(features)({"a": ids, "b": ids})
        model = keras.Model(ids, keras.layers.Dense(64)(found["a"] + found["b"]))
        model.compile("sgd", "mse")
        model.fit(np.arange(8), np.ones((8, 64)), verbose=0)

    def after(count):
        for _ in range(count):
            fit_and_drop()
            keras.backend.clear_session()
        return status("VmRSS"), len(os.listdir("/proc/self/fd"))

    print(json.dumps([after(10), after(40)]))
    """
    (early, early_files), (late, late_files) = measured(code, tmp_path)
    # Each model's table has 8 MiB.
    assert late - early < 8 * 2**20
    assert late_files == early_files


@tf.custom_gradient
def reversed_gradient(x):
    return x, lambda upstream: -upstream


@pytest.mark.parametrize(
    "make",
    [
        lambda: keras.layers.Dense(1),
        lambda: keras.layers.Lambda(reversed_gradient),
        keras.layers.BatchNormalization,
    ],
)
def test_a_dropped_model_lets_go_of_its_table_whatever_else_it_holds(make):
    model = keras.Sequential([keras.Input((), dtype="int64"), mxrec.SparseEmbedding(1), make()])
    model.compile("adam", "mse")
    model.fit(np.arange(8), np.ones(8), validation_split=0.5, verbose=0)
    model.predict(np.arange(8), verbose=0)
    handle = weakref.ref(model.layers[0].table.resource_handle)
    del model
    keras.backend.clear_session()
    gc.collect()
    assert handle() is None


def test_a_traced_function_keeps_its_table_and_its_custom_gradient():
    def traced():
        layer = numbered_layer()
        function = tf.function(lambda x: layer.table.lookup([2]) * reversed_gradient(x))
        return function.get_concrete_function(tf.TensorSpec(()))

    function, x = traced(), tf.Variable(1.0)
    gc.collect()
    with tf.GradientTape() as tape:
        output = function(x)
    assert tape.gradient(output, x) == -22


def test_a_copy_of_a_graph_with_no_table_keeps_its_custom_gradient():
    mxrec.SparseEmbedding(1)
    x = tf.constant(1.0)
    frozen = convert_variables_to_constants_v2(
        tf.function(reversed_gradient).get_concrete_function(x)
    )
    gc.collect()
    with tf.GradientTape() as tape:
        tape.watch(x)
        output = frozen(x)
    assert tape.gradient(output, x) == -1


@pytest.mark.slow
def test_dropped_layers_leave_nothing():
    code = """
    def after(count):
        for _ in range(count):
            mxrec.SparseEmbedding(4)
        return status("VmRSS")

    start = after(50)
    print((after(200) - start) / 200)
    """
    assert measured(code) < 20_000


@pytest.mark.slow
@pytest.mark.parametrize(("name", "most"), [("m.keras", 1.9), ("m.weights.h5", 0.7)])
def test_a_save_needs_no_more_room_than_keras_does(tmp_path, name, most):
    code = """
    model = keras.Sequential([keras.Input((), dtype="int64"), filled(2**20)])
    before = status("VmRSS")
    open("/proc/self/clear_refs", "w").write("5")
    (model.save if sys.argv[1].endswith(".keras") else model.save_weights)(sys.argv[1])
    print((status("VmHWM") - before) / 2**28)
    """
    assert measured(code, tmp_path / name) < most
