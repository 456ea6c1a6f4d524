"""`emb_initializer` and `init_param`, against the matrix that the initializer itself would fill."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from tests.helpers import assert_close

V1 = tf.compat.v1
ROWS, DIM = 2000, 50


def initial_rows(initializer, count=ROWS, **arguments):
    arguments = {"device_vocabulary_size": ROWS, **arguments}
    layer = mxrec.create_table(tf.int64, tf.TensorShape([DIM]), "t", initializer, **arguments)
    return mxrec.sparse_lookup(layer, np.arange(count), is_train=True).numpy()


@pytest.mark.parametrize(
    "initializer",
    [
        V1.zeros_initializer(),
        V1.ones_initializer(),
        V1.constant_initializer(0.1),
        V1.random_uniform_initializer(),
        V1.random_uniform_initializer(-3, -1),
        V1.random_normal_initializer(1, 2),
        V1.truncated_normal_initializer(),
        V1.truncated_normal_initializer(1, 0.05),
        V1.variance_scaling_initializer(mode="fan_avg", distribution="normal"),
        V1.variance_scaling_initializer(2.0, "fan_out", "untruncated_normal"),
        V1.glorot_uniform_initializer(),
        V1.glorot_normal_initializer(),
        tf.zeros_initializer(),
        tf.ones_initializer(),
        tf.constant_initializer(-2.0),
        tf.random_uniform_initializer(),
        tf.random_normal_initializer(),
        keras.initializers.HeNormal(),
        keras.initializers.LecunUniform(),
    ],
    ids=lambda initializer: type(initializer).__name__,
)
def test_initial_values_have_the_initializers_own_distribution(initializer):
    expected, levels = np.asarray(initializer((ROWS, DIM))), [0.002, 0.05, 0.3, 0.5, 0.8, 0.998]
    found = initial_rows(initializer)
    difference = np.quantile(found, levels) - np.quantile(expected, levels)
    assert np.abs(difference).max() <= 0.15 * expected.std(dtype=float)
    assert found.std(dtype=float) == pytest.approx(expected.std(dtype=float), rel=0.015)


@pytest.mark.parametrize(
    ("initializer", "factor"),
    [
        ("ones", 0.25),
        (V1.random_uniform_initializer(1, 3, seed=0), -10),
        (tf.random_normal_initializer(1, 2, seed=0), 0.25),
        (V1.truncated_normal_initializer(1, 2, seed=0), -10),
        (V1.glorot_normal_initializer(seed=0), 0),
    ],
)
def test_init_param_multiplies_each_value_of_the_same_seed(initializer, factor):
    scaled = initial_rows(initializer, 5, init_param=factor)
    assert_close(scaled, factor * initial_rows(initializer, 5))


def test_another_seed_gives_other_values():
    first, second = (initial_rows(V1.truncated_normal_initializer(seed=s), 5) for s in (0, 1))
    assert np.all(first != second)


class Doubled(V1.truncated_normal_initializer):
    def __call__(self, *arguments, **keywords):
        return 2 * super().__call__(*arguments, **keywords)


@pytest.mark.parametrize(
    "initializer",
    [
        V1.orthogonal_initializer(),
        V1.constant_initializer([1.0] * DIM),
        V1.random_normal_initializer(stddev=np.inf),
        Doubled(),
        lambda shape: tf.zeros(shape),
        "no_such",
        None,
    ],
)
def test_other_initializers_are_refused(initializer):
    with pytest.raises(ValueError, match=r"emb_initializer=.*assign"):
        initial_rows(initializer)


@pytest.mark.parametrize(
    ("grows", "sizes"),
    [
        (False, {"device_vocabulary_size": None}),
        (False, {"host_vocabulary_size": ROWS}),
        (True, {}),
    ],
)
def test_variance_scaling_needs_a_fixed_matrix(grows, sizes):
    mxrec.init(use_dynamic_expansion=grows)
    with pytest.raises(ValueError, match=r"emb_initializer=VarianceScaling.*stddev"):
        initial_rows(V1.variance_scaling_initializer(), **sizes)


@pytest.mark.parametrize("factor", [10.5, np.nan, "2", True, None])
def test_a_bad_init_param_is_named(factor):
    with pytest.raises(ValueError, match=f"init_param={factor!r}"):
        initial_rows("ones", init_param=factor)
