"""create_table, sparse_lookup, FeatureSpec and import_recsdk."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec

from helpers import assert_close, eager_and_traced, rows, step


def create(**arguments):
    optimizer = keras.optimizers.SGD(1.0)
    return mxrec.create_table(tf.int64, [1], "users", "ones", optimizer=optimizer, **arguments)


@eager_and_traced
def test_minus_one_means_no_key(run):
    layer = create()
    assert_close(run(mxrec.sparse_lookup)(layer, [-1, 5]), [[0], [1]])
    step(layer, lambda: 3 * mxrec.sparse_lookup(layer, [-1, 5]))
    assert rows(layer) == {5: [-2]}
    assert_close(mxrec.sparse_lookup(create(padding_idx=None), [-1]), [[1]])


def test_the_serving_default_applies_outside_training():
    layer = create()
    assert_close(mxrec.sparse_lookup(layer, [5], is_train=False), [[0]])
    assert_close(mxrec.sparse_lookup(layer, [5], is_train=False, serving_default_value=7), [[7]])
    assert_close(mxrec.sparse_lookup(layer, [5], serving_default_value=7), [[1]])


def test_is_grad_applies_to_one_lookup():
    layer = create()
    step(layer, lambda: mxrec.sparse_lookup(layer, [1], is_grad=False) + layer([2]))
    assert rows(layer) == {2: [0]}


def test_send_count_applies_to_one_lookup():
    mxrec.init(use_dynamic=False)
    layer = create()
    assert mxrec.sparse_lookup(layer, [1, 2], send_count=2).shape == (2, 1)
    with pytest.raises(tf.errors.InvalidArgumentError, match="send_count=1"):
        mxrec.sparse_lookup(layer, [1, 2], send_count=1)


def test_name_scopes_the_ops():
    layer = create()
    graph = tf.function(
        lambda: mxrec.sparse_lookup(layer, [1], name="mine")
    ).get_concrete_function()
    assert any(op.name.startswith("mine/") for op in graph.graph.get_operations())


@eager_and_traced
def test_a_feature_spec_finds_its_ids_in_a_batch(run):
    layer, batch = create(), {"a": tf.constant([1]), "b": tf.constant([1, 2])}
    by_name, by_key = mxrec.FeatureSpec("a"), mxrec.FeatureSpec("a", "users", index_key="b")
    assert run(mxrec.sparse_lookup)(layer, by_name, batch=batch).shape == (1, 1)
    assert run(mxrec.sparse_lookup)(layer, by_key, batch=batch, is_train=False).shape == (2, 1)
    assert (by_name.pipeline_mode, by_key.pipeline_mode) == ({True}, {False})


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="float32"):
        mxrec.create_table(tf.float32, 4, "users", "zeros")
    with pytest.raises(TypeError, match="hashtable"):
        mxrec.sparse_lookup(tf.ones((2, 2)), [1])
    with pytest.raises(KeyError, match="index_key"):
        mxrec.sparse_lookup(create(), mxrec.FeatureSpec("a"), batch={"b": [1]})
    with pytest.raises(ValueError, match="table_name='items'"):
        mxrec.sparse_lookup(create(), mxrec.FeatureSpec("a", "items"), batch={"a": [1]})


def write_table(folder, keys, values, **attributes):
    keys, values = np.array(keys, "<i8"), np.array(values, "<f4")
    for name, data in (("key", keys), ("embedding", values)):
        (folder / name).mkdir()
        data.tofile(folder / name / "slice.data")
        described = attributes.get(name, [*data.shape, data.itemsize])
        np.array(described, "<i8").tofile(folder / name / "slice.attribute")


def test_import_recsdk_adds_rows_of_many_chunks(tmp_path):
    keys = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 40_000)
    values = np.arange(64 * len(keys)).reshape(-1, 64)
    write_table(tmp_path, keys, values)
    table = mxrec.SparseEmbedding(64).table
    table.assign([5], np.ones((1, 64)))
    table.import_recsdk(tmp_path)
    assert table.size() == 40_001
    assert_close(table.lookup(keys), values, 0)


@pytest.mark.parametrize(
    ("values", "attributes", "error", "message"),
    [
        ([[1, 1]] * 2, {}, ValueError, "has dim=1"),
        ([[1]], {}, tf.errors.DataLossError, "has 1 rows"),
        ([[1]] * 2, {"key": [2**61, 8]}, tf.errors.DataLossError, "key/slice.data has 16 bytes"),
        ([[1]] * 2, {"key": [2, 4]}, tf.errors.DataLossError, "followed by 8"),
        ([[1]] * 2, {"embedding": [-2, -1, 4]}, tf.errors.DataLossError, "followed by 4"),
        ([[1]] * 2, {"embedding": [2, 1]}, tf.errors.DataLossError, "slice.attribute has 16"),
        ([[1]] * 2, {}, tf.errors.ResourceExhaustedError, "is full"),
    ],
)
def test_a_failed_import_changes_nothing(tmp_path, values, attributes, error, message):
    write_table(tmp_path, [1, 2], values, **attributes)
    layer = create(device_vocabulary_size=2)
    layer.table.assign([5], [[5]])
    with pytest.raises(error, match=message):
        layer.table.import_recsdk(tmp_path)
    assert rows(layer) == {5: [5]}


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(tf.errors.DataLossError, match=r"key/slice\.attribute is missing"):
        create().table.import_recsdk(tmp_path)
