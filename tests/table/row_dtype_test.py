"""`row_dtype`, against NumPy's own 16-bit types and a float32 table."""

import itertools
import json

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from tests.helpers import assert_close, on_disk, sgd_layer, step, whole_state
from tests.layers.copies_test import CARRY

TYPES = "float32", "bfloat16", "float16"
NARROW = pytest.mark.parametrize("dtype", TYPES[1:])
KEYS = np.arange(50)
VALUES = np.float32(np.random.default_rng(0).normal(size=(50, 3)) * np.logspace(-9, 4, 50)[:, None])


def rounded(values, dtype):
    return (
        np.asarray(values, np.float32).astype(tf.as_dtype(dtype).as_numpy_dtype).astype("float32")
    )


def model_of(dtype, dim=3, **arguments):
    layer = sgd_layer(dim, row_dtype=dtype, name="items", optimizer="adagrad", **arguments)
    model = keras.Sequential([keras.Input((), dtype="int64"), layer], name="model")
    model.compile("sgd", "mse")
    model.optimizer.build(model.trainable_variables)
    return model


@NARROW
def test_rows_and_initial_values_are_rounded_and_the_default_is_not(dtype):
    arguments = {"embeddings_initializer": "normal", "seed": 3, "default_value": 0.1}
    layer, wide = sgd_layer(3, row_dtype=dtype, **arguments), sgd_layer(3, **arguments)
    initial = rounded(wide(KEYS, training=True), dtype)
    np.testing.assert_array_equal(layer(KEYS, training=True), initial)
    layer.table.assign(KEYS, VALUES)
    np.testing.assert_array_equal(layer.table.export()[1], rounded(VALUES, dtype))
    assert layer([99]).dtype == tf.float32
    np.testing.assert_array_equal(
        layer([99, 49]), [np.float32([0.1] * 3), rounded(VALUES[49], dtype)]
    )


@NARROW
def test_small_steps_add_up_and_runs_repeat_in_any_storage(tmp_path, dtype):
    def trained(**storage):
        layer = sgd_layer(33, row_dtype=dtype, embeddings_initializer="ones", seed=5, **storage)
        optimizer = keras.optimizers.SGD()
        traced = tf.function(lambda: step(layer, lambda: -1e-4 * layer(KEYS), optimizer))
        for _ in range(500):
            traced()
        return layer(KEYS).numpy()

    values = trained()
    assert values.mean() == pytest.approx(1.05, abs=2e-3)
    np.testing.assert_array_equal(trained(**on_disk(tmp_path, 7)), values)


@NARROW
@pytest.mark.parametrize("rule", ["sgd", "adagrad", "adam", "adamw", "ftrl", "rowwise_adagrad"])
def test_training_follows_a_float32_table(dtype, rule):
    common = {"optimizer": rule, "combiner": "mean", "seed": 1, "embeddings_regularizer": "l2"}
    layers = {t: mxrec.SparseEmbedding(5, row_dtype=t, **common) for t in ("float32", dtype)}
    both, rng = mxrec.SparseEmbeddingCollection(layers, True), np.random.default_rng(0)
    for _ in range(8):
        ids = rng.integers(0, 9, (6, 3))
        step(both, lambda ids=ids: tf.square(both(dict.fromkeys(layers, ids)) - 1))
    wide, narrow = (layer.table.lookup(range(9)) for layer in layers.values())
    assert_close(narrow, wide, 8 * {"bfloat16": 2**-9, "float16": 2**-12}[dtype])
    np.testing.assert_array_equal(narrow, rounded(narrow, dtype))


@pytest.mark.parametrize(
    "way", ["set_weights", "weights_file", "tf_checkpoint", "mxrec_checkpoint"]
)
def test_a_save_of_one_type_restores_into_another(tmp_path, way):
    for number, (saved, dtype) in enumerate(itertools.product(TYPES, TYPES)):
        source, target = model_of(saved), model_of(dtype)
        source.train_on_batch(KEYS, np.ones((50, 3)))
        source.layers[0].table.assign(KEYS, VALUES)
        (tmp_path / str(number)).mkdir()
        CARRY[way](source, target, tmp_path / str(number))
        np.testing.assert_array_equal(target(KEYS), rounded(rounded(VALUES, saved), dtype))
        states = [whole_state(model.layers[0])["optimizer_state"] for model in (source, target)]
        np.testing.assert_array_equal(*states)


def test_no_delta_follows_a_checkpoint_of_another_type(tmp_path):
    (wide := model_of("float32")).layers[0].table.assign(KEYS, VALUES)
    mxrec.save_checkpoint(wide, tmp_path)
    mxrec.restore_checkpoint(narrow := model_of("bfloat16"), tmp_path, skip_mismatch=True)
    for _ in range(2):
        mxrec.save_checkpoint(narrow, tmp_path, delta=True)
    parents = [
        json.loads(p.read_text())["parent"] for p in sorted(tmp_path.glob("*/manifest.json"))
    ]
    assert parents == [None, None, "checkpoint-000002"]
    mxrec.restore_checkpoint(wide, tmp_path)
    np.testing.assert_array_equal(wide(KEYS), narrow(KEYS))


@NARROW
def test_memory_files_and_exports_take_two_bytes_a_value(tmp_path, dtype):
    layer = sgd_layer(512, row_dtype=dtype, default_value=0.1)
    model = keras.Sequential([keras.Input((), dtype="int64"), layer])
    layer.table.assign(range(2048), np.random.default_rng(0).normal(size=(2048, 512)))
    for name in ("h5", "tf", "own", "keras", "stock"):
        (tmp_path / name).mkdir()
    model.save_weights(tmp_path / "h5" / "m.weights.h5")
    tf.train.Checkpoint(model=model).write(str(tmp_path / "tf" / "c"))
    mxrec.save_checkpoint(model, tmp_path / "own")
    model.export(tmp_path / "keras", verbose=False)
    mxrec.export_model(model, tmp_path / "stock")
    sizes = [sum(p.stat().st_size for p in each.rglob("*")) for each in tmp_path.iterdir()]
    assert all(2**21 < size < 1.2 * 2**21 for size in [*sizes, layer.table.stats()["bytes"]])
    for name in ("keras", "stock"):
        served, keys = tf.saved_model.load(str(tmp_path / name)), np.array([5, -1])
        np.testing.assert_array_equal(served.serve(keys), model(keys))
    lines = []
    model.summary(print_fn=lambda text, **_: lines.append(text))
    assert "(2.00 MB)" in "".join(lines)
    with h5py.File(tmp_path / "h5" / "m.weights.h5") as file:
        bits = file[f"layers/sparse_embedding/vars/{dtype}_values"][()]
    np.testing.assert_array_equal(
        tf.cast(tf.bitcast(bits, dtype), "float32"), layer.table.export()[1]
    )


def test_values_beyond_float16_are_never_stored(tmp_path):
    wide, narrow = model_of("float32", 1), model_of("float16", 1)
    wide.layers[0].table.assign([1], [[1e5]])
    narrow.layers[0].table.assign([2], [[3.0]])
    mxrec.save_checkpoint(wide, tmp_path)
    for store in (
        lambda: narrow.layers[0].table.assign([1], [[1e5]]),
        lambda: mxrec.restore_checkpoint(narrow, tmp_path),
    ):
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"'items'.*cannot hold.*100000"):
            store()
    assert narrow(np.array([1, 2])).numpy().tolist() == [[0], [3]]
    layer = sgd_layer(row_dtype="float16")
    step(layer, lambda: layer([1, 2]) * [[1e5], [1.0]])
    assert (layer([1, 2]).numpy().tolist(), layer.table.stats()["skipped_steps"]) == (
        [[0], [-1]],
        1,
    )
    with pytest.raises(ValueError, match="up to 100000, which row_dtype='float16' cannot hold"):
        sgd_layer(row_dtype="float16", embeddings_initializer=keras.initializers.Constant(1e5))


def test_a_type_is_named_in_any_usual_way():
    for given in ("float16", "Float16", tf.float16, np.float16, np.dtype("float16")):
        assert sgd_layer(row_dtype=given).get_config()["row_dtype"] == "float16"
    for given in ("int8", "float64", None, 16):
        with pytest.raises(ValueError, match="`row_dtype` must be one of"):
            sgd_layer(row_dtype=given)
