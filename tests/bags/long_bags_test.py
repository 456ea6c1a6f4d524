"""Sums of so many terms that float32 alone would lose them."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from tests.helpers import assert_close, rows, sgd_layer, step

TENTH = np.float32(0.1)


def assert_relative(actual, expected):
    np.testing.assert_allclose(np.reshape(actual, -1), expected, rtol=1e-5)


def through_matrix(ids, mode, weights=None):
    """The output, and the gradient of the one row."""
    matrix = tf.Variable([[TENTH]])
    with tf.GradientTape() as tape:
        output = mxrec.embedding_bag(matrix, ids, mode=mode, per_sample_weights=weights)
    return output, tape.gradient(output, matrix).values


def through_table(ids, mode, weights=None):
    layer = sgd_layer(combiner=mode)
    layer.table.assign([0], [[TENTH]])
    output = layer(ids, weights)
    step(layer, lambda: layer(ids, weights, training=True))
    return output, TENTH - rows(layer)[0][0]


@pytest.mark.slow
@pytest.mark.parametrize("through", [through_matrix, through_table])
@pytest.mark.parametrize("size", [10**6, 10**7, 4 * 10**7])
def test_the_mean_of_a_tenth_is_a_tenth(through, size):
    output, gradient = through(tf.zeros([1, size], tf.int64), "mean")
    assert_relative(output, 0.1)
    assert_relative(gradient, 1)


@pytest.mark.parametrize("through", [through_matrix, through_table])
@pytest.mark.parametrize(("mode", "share"), [("sum", 3e5), ("mean", 1), ("sqrtn", 1e3)])
def test_weighted_bags(through, mode, share):
    output, gradient = through(tf.zeros([1, 10**6], tf.int64), mode, tf.fill([1, 10**6], 0.3))
    assert_relative(output, 0.1 * share)
    assert_relative(gradient, share)


@pytest.mark.parametrize("size", [50_000, 10**6])
def test_the_gradient_of_an_id_that_is_in_every_sample(size):
    ids, matrix, layer = np.zeros(size, np.int64), tf.Variable([[0.0]]), sgd_layer()
    with tf.GradientTape() as tape:
        loss = 0.1 * mxrec.embedding_lookup(matrix, ids)
    assert_relative(tape.gradient(loss, matrix).values, size / 10)
    step(layer, lambda: 0.1 * layer(ids, training=True))
    assert_relative(rows(layer)[0], -size / 10)


class EveryMode(keras.Model):
    def __init__(self):
        super().__init__()
        self.tables = [sgd_layer(combiner=m, padding_idx=1) for m in ("sum", "mean", "sqrtn")]
        for layer in self.tables:
            layer.table.assign([0], [[TENTH]])
        self.matrix = self.add_weight((2, 1), keras.initializers.Constant(0.1))

    def call(self, ids):
        weights = 0.3 * tf.ones_like(ids, tf.float32)
        outputs = [layer(ids, each) for each in (None, weights) for layer in self.tables]
        return tf.concat([*outputs, mxrec.embedding_bag(self.matrix, ids, padding_idx=1)], 1)


@pytest.mark.slow
@pytest.mark.parametrize("ragged", [True, False])
def test_an_export_of_stock_ops(tmp_path, ragged):
    sizes = np.array([3, 0, 10**6, 4096, 5000, 1])
    # Each bag ends in padding.
    ids = tf.RaggedTensor.from_row_lengths(np.zeros(sizes.sum(), np.int64), sizes)
    ids = tf.concat([ids, tf.ones([len(sizes), 2], tf.int64)], 1)
    ids = ids if ragged else ids.to_tensor(1)
    spec = (tf.RaggedTensorSpec if ragged else tf.TensorSpec)([None, None], tf.int64)
    model = EveryMode()
    model(ids[:1])
    mxrec.export_model(model, tmp_path / "model", input_signature=[spec])
    served = tf.saved_model.load(str(tmp_path / "model"))
    output = served.serve(ids).numpy()

    some, roots = sizes > 0, np.sqrt(sizes)
    assert_close(output.T * 10, [sizes, some, roots, 0.3 * sizes, some, roots, some], 1e-4)
    assert not ragged or output[3, 0] == np.cumsum(np.full(4096, TENTH))[-1]
    assert served.serve(ids[:0]).shape == (0, 7)
