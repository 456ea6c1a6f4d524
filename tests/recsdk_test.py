"""create_table, sparse_lookup and FeatureSpec."""

import keras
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
