"""Finite gradients whose update would not be."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import optimizers

from tests.helpers import (
    assert_close,
    eager_and_traced,
    rows,
    run_python,
    sgd_layer,
    step,
    whole_state,
)
from tests.training.optimizer_test import OPTIMIZERS


def train(layer, ids, gradients, optimizer=None, **arguments):
    gradients = np.array(gradients, np.float32)[:, None]
    step(layer, lambda: layer(ids, training=True, **arguments) * gradients, optimizer)


def row_and_state(layer, key):
    state = whole_state(layer)
    place = state["keys"].tolist().index(key)
    return [*state["values"][place], *state["optimizer_state"][place]]


@eager_and_traced
@pytest.mark.parametrize(
    ("name", "gradients"),
    [(name, [1e20]) for name in ("adam", "amsgrad", "ftrl", "adagrad", "rowwise_adagrad")]
    + [(name, [2e38, 2e38]) for name in OPTIMIZERS],
)
def test_a_row_that_would_overflow_is_kept_and_the_rest_step(run, name, gradients):
    layer, twin = (
        sgd_layer(optimizer=OPTIMIZERS[name](), seed=0, decay_absent_rows=False) for _ in range(2)
    )
    for each in (layer, twin):
        train(each, [7, 8], [1, 1])
    optimizer = optimizers.SGD()
    run(lambda: train(layer, [8] + [7] * len(gradients), [1, *gradients], optimizer))()
    train(twin, [8], [1])
    for each in (layer, twin):
        train(each, [7, 8], [1, 1])
    np.testing.assert_equal(whole_state(layer), whole_state(twin))
    assert [each.table.stats()["skipped_steps"] for each in (layer, twin)] == [1, 0]


@pytest.mark.parametrize(
    ("optimizer", "gradient", "weight"),
    [
        (lambda: optimizers.SGD(1.0), 1e30, 1e30),
        (lambda: optimizers.SGD(1e30), 1e10, 1),
        (lambda: optimizers.SGD(1e20, weight_decay=1e20), 0, 1),
        (lambda: optimizers.Adagrad(initial_accumulator_value=0, epsilon=0), 0, 1),
        (lambda: optimizers.Adam(epsilon=0), 0, 1),
        (lambda: optimizers.Ftrl(0.0), 1, 1),
    ],
    ids=["weight", "rate", "decay", "adagrad_epsilon", "adam_epsilon", "ftrl_rate"],
)
def test_other_ways_out_of_the_finite_numbers(optimizer, gradient, weight):
    layer = sgd_layer(optimizer=optimizer(), combiner="sum")
    layer.table.assign([7], [[3.0]])
    before = row_and_state(layer, 7)
    train(layer, [[7]], [gradient], weights=tf.constant([[weight]], tf.float32))
    assert row_and_state(layer, 7) == before
    assert layer.table.stats()["skipped_steps"] == 1


@pytest.mark.parametrize(
    ("name", "gradient"), [("sgd", 3e38), ("momentum", 1e38), ("adam", 1e19), ("ftrl", 1e19)]
)
def test_a_huge_gradient_whose_update_is_finite_is_applied_as_keras_does(name, gradient):
    layer, variable = sgd_layer(optimizer=OPTIMIZERS[name]()), keras.Variable([0.0])
    train(layer, [7], [gradient])
    OPTIMIZERS[name]().apply([tf.constant([gradient])], [variable])
    assert variable.numpy() != 0
    assert_close(rows(layer)[7], variable.numpy())
    assert layer.table.stats()["skipped_steps"] == 0


@pytest.mark.slow
def test_an_overflow_is_warned_of():
    code = """
        from tests.helpers import sgd_layer, step
        layer = sgd_layer(optimizer="adam", name="items")
        step(layer, lambda: 1e20 * layer([7], training=True))
    """
    log = run_python(code, TF_CPP_MIN_LOG_LEVEL="1").stderr
    assert "Table 'items' skipped a step for the rows whose update is not finite" in log
