"""What a table on a GPU refuses, and that it is then as it was."""

import numpy as np
import pytest
import tensorflow as tf

import mxrec
from tests.gpu import devices
from tests.helpers import rows, run_python, sgd_layer, step, whole_state


def test_a_full_table_stops_the_step_of_every_table():
    layers = {
        "full": sgd_layer(placement="gpu", device_vocabulary_size=3, name="full"),
        "other": sgd_layer(),
    }
    collection = mxrec.SparseEmbeddingCollection(layers, concatenate=True)
    step(collection, lambda: collection({"full": [1, 2], "other": [1, 2]}))
    before = list(map(whole_state, layers.values()))
    with pytest.raises(tf.errors.ResourceExhaustedError, match=r"'full' is full.*needs 4 rows"):
        step(collection, lambda: collection({"full": [1, 3, 4], "other": [1, 3, 4]}))
    np.testing.assert_equal(list(map(whole_state, layers.values())), before)
    layers["full"].table.remove([2])
    step(collection, lambda: collection({"full": [1, 3, 4], "other": [1, 3, 4]}))
    assert rows(layers["full"]) == {1: [-2], 3: [-1], 4: [-1]}


@pytest.mark.skipif(bool(devices.EMULATED), reason="device_table_test.cc rations the emulation")
def test_a_full_gpu_loses_no_row_and_the_table_can_still_be_saved(tmp_path):
    code = """
        from tests.gpu import devices
        devices.divide(400)
        import sys, numpy as np, pytest, tensorflow as tf, mxrec
        from tests.helpers import sgd_layer, step
        layer, size, steps = sgd_layer(256, placement="gpu", name="big"), 20_000, 0
        with pytest.raises(tf.errors.ResourceExhaustedError, match="GPU has no room|OOM"):
            for steps in range(100):
                step(layer, lambda: layer(np.arange(size) + steps * size))
        assert steps > 10 and layer.table.size() == steps * size
        with pytest.raises(tf.errors.ResourceExhaustedError, match="'big' cannot grow from"):
            for more in range(100):
                layer.table.assign(-1 - np.arange(2000) - more * 2000, -np.ones((2000, 256), "f4"))
        mxrec.save_checkpoint(layer, sys.argv[1])
        on_host = sgd_layer(256, name="big")
        mxrec.restore_checkpoint(on_host, sys.argv[1])
        keys, values = (x.numpy() for x in on_host.table.export())
        assert sorted(keys) == list(range(-2000 * more, steps * size)) and (values == -1).all()
        layer.table.remove(np.arange(5 * size))
        step(layer, lambda: layer(np.arange(size)))
    """
    run_python(code, tmp_path)


def test_a_threshold_that_a_feature_spec_brings_is_refused():
    table = mxrec.create_table(tf.int64, 2, "t", "zeros", placement="gpu")
    spec = mxrec.FeatureSpec("ids", access_threshold=3)
    with pytest.raises(ValueError, match="placement='gpu', which cannot honour access_threshold=3"):
        mxrec.sparse_lookup(table, spec, batch={"ids": tf.constant([1], tf.int64)})


def test_a_gpu_that_is_not_there_is_named():
    with tf.device("GPU:63"), pytest.raises(RuntimeError, match=r"GPU:63.*has only"):
        sgd_layer(placement="gpu")


def test_the_table_answers_every_direct_call():
    layer = sgd_layer(2, placement="gpu", default_value=[7, 8])
    table = layer.table
    table.assign([-1, 2**63 - 1, 5, -1], np.arange(8.0).reshape(4, 2))
    table.remove([5, 6])
    table.set_clock(4)
    assert rows(layer) == {-1: [6, 7], 2**63 - 1: [2, 3]}
    assert table.contains([-1, 5]).numpy().tolist() == [True, False]
    assert table.lookup([5]).numpy().tolist() == [[7, 8]]
    assert len(table.sample(1)[0]) == 1 and table.evict() == 0 and table.stats()["clock"] == 4
    lines = []
    mxrec.summary(layer, lines.append)
    assert " GPU " in lines[0]
