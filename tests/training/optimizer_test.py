"""The fused optimizers, against Keras's own."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import optimizers

import mxrec
from mxrec.optimizers import RowwiseAdagrad
from tests.helpers import assert_close, eager_and_traced, rows, sgd_layer, step, whole_state

OPTIMIZERS = {
    "sgd": lambda: optimizers.SGD(0.1),
    "momentum": lambda: optimizers.SGD(0.1, momentum=0.9),
    "nesterov": lambda: optimizers.SGD(0.1, momentum=0.8, nesterov=True, weight_decay=0.1),
    "adagrad": lambda: optimizers.Adagrad(0.1, initial_accumulator_value=0.3, epsilon=0.01),
    "adam": lambda: optimizers.Adam(0.1, beta_1=0.8, beta_2=0.9, epsilon=0.01),
    "amsgrad": lambda: optimizers.Adam(0.1, beta_2=0.5, amsgrad=True),
    "adamw": lambda: optimizers.AdamW(0.1, weight_decay=0.2),
    "ftrl": lambda: optimizers.Ftrl(0.1, -0.5, 0.2, 0.3, 0.1, 0.05, beta=0.4),
    "ftrl_power": lambda: optimizers.Ftrl(0.1, learning_rate_power=-0.3),
    "rmsprop": lambda: optimizers.RMSprop(0.1, rho=0.8, epsilon=0.01),
    "rmsprop_momentum": lambda: optimizers.RMSprop(0.1, momentum=0.7),
    "centered_rmsprop": lambda: optimizers.RMSprop(0.1, centered=True, weight_decay=0.1),
    "centered_rmsprop_momentum": lambda: optimizers.RMSprop(0.1, momentum=0.5, centered=True),
    "adadelta": lambda: optimizers.Adadelta(1.0, rho=0.8, epsilon=0.01),
    "adamax": lambda: optimizers.Adamax(0.1, beta_1=0.8, beta_2=0.7, epsilon=0.01),
    "nadam": lambda: optimizers.Nadam(0.1, beta_1=0.8, beta_2=0.9, epsilon=0.01),
    "lion": lambda: optimizers.Lion(0.1, beta_1=0.7, beta_2=0.8, weight_decay=0.1),
    "rowwise_adagrad": lambda: RowwiseAdagrad(0.1, initial_accumulator_value=0.2),
    "schedule": lambda: optimizers.Adam(optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)),
}


def check_against(layer, twin, rng):
    """Only touched rows move, so the twin's other rows and their state are put back each step."""
    keys = rng.integers(-(2**63), 2**63 - 1, 12)
    matrix = keras.Variable(layer(keys, training=True))
    twin.build([matrix])
    row_wise = [matrix, *(v for v in twin.variables if len(v.shape) == 2)]
    seen = np.zeros(12, bool)
    for _ in range(5):
        ids = rng.integers(0, 12, 10)
        upstream = rng.normal(size=(10, layer.dim)).astype(np.float32)
        step(layer, lambda ids=ids, upstream=upstream: layer(keys[ids]) * upstream)
        touched = np.isin(np.arange(12), ids)
        before = [variable.numpy() for variable in row_wise]
        twin.apply([tf.math.unsorted_segment_sum(upstream, ids, 12)], [matrix])
        for variable, old in zip(row_wise, before, strict=True):
            variable.assign(np.where(touched[:, None], variable.numpy(), old))
        seen |= touched
        assert_close(layer(keys, training=True), matrix.numpy())
    assert set(rows(layer)) == set(keys[seen])


@pytest.mark.parametrize("dim", [1, 16, 37])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_matches_keras(name, dim):
    layer = mxrec.SparseEmbedding(dim, optimizer=OPTIMIZERS[name](), decay_absent_rows=False)
    check_against(layer, OPTIMIZERS[name](), np.random.default_rng(dim))


@pytest.mark.parametrize(
    "name",
    [
        "sgd",
        "adagrad",
        "adam",
        "AdamW",
        "ftrl",
        "rmsprop",
        "adadelta",
        "adamax",
        "nadam",
        "lion",
        "rowwise_adagrad",
    ],
)
def test_names_mean_the_keras_defaults(name):
    twin = RowwiseAdagrad() if name == "rowwise_adagrad" else optimizers.get(name)
    check_against(mxrec.SparseEmbedding(8, optimizer=name), twin, np.random.default_rng(0))


def test_rowwise_adagrad_follows_its_formula():
    layer = sgd_layer(2, optimizer=RowwiseAdagrad(0.5, initial_accumulator_value=3.5, epsilon=0))
    step(layer, lambda: layer([1]) * [3.0, 4.0])
    assert_close(layer([1]), -0.5 * np.array([[3, 4]]) / np.sqrt(3.5 + (9 + 16) / 2))


def test_equal_keys_merge_before_the_update():
    layer = sgd_layer(optimizer=optimizers.Adagrad(1.0, initial_accumulator_value=0))
    step(layer, lambda: layer([5, 5]) * [[1.0], [2.0]])
    assert_close(layer([5]), [[-1]])


def test_adam_leaves_untouched_rows_and_their_moments_alone():
    layer = sgd_layer(optimizer="adam")
    step(layer, lambda: layer([1]))
    first = whole_state(layer)
    step(layer, lambda: layer([2]))
    second = whole_state(layer)
    for name in ("values", "optimizer_state"):
        assert first[name][0].any()
        np.testing.assert_array_equal(first[name][0], second[name][0])


@eager_and_traced
def test_the_learning_rate_is_read_each_step(run):
    layer, optimizer = sgd_layer(), optimizers.SGD()
    train = run(lambda: step(layer, lambda: layer([1]), optimizer))
    train()
    layer.table.optimizer.learning_rate = 0.25
    train()
    assert rows(layer) == {1: [-1.25]}


def test_tables_that_share_a_schedule_each_count_their_own_steps():
    shared = optimizers.SGD(optimizers.schedules.PiecewiseConstantDecay([0], [1.0, 10.0]))
    first, second = sgd_layer(optimizer=shared), sgd_layer(optimizer=shared)
    for layer in (first, first, second):
        step(layer, lambda layer=layer: layer([1]))
    assert (rows(first), rows(second)) == ({1: [-11]}, {1: [-1]})


class Subclass(optimizers.Adam):
    pass


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (lambda: "adafactor", "adafactor"),
        (optimizers.Lamb, "Lamb"),
        (Subclass, "Subclass"),
        (lambda: optimizers.Adam(use_ema=True), "use_ema"),
        (lambda: optimizers.Adam(loss_scale_factor=2.0), "loss_scale_factor"),
        (lambda: optimizers.Adam(gradient_accumulation_steps=2), "gradient_accumulation_steps"),
        (lambda: optimizers.Adam(epsilon=float("nan")), "epsilon"),
    ],
)
def test_what_a_table_cannot_honour_is_refused(optimizer, message):
    with pytest.raises(ValueError, match=message):
        mxrec.SparseEmbedding(2, optimizer=optimizer())


def trained_twin(name, rng):
    twin, matrix = OPTIMIZERS[name](), keras.Variable(rng.normal(size=(5, 3)).astype(np.float32))
    for _ in range(3):
        twin.apply([tf.constant(rng.normal(size=(5, 3)), tf.float32)], [matrix])
    return twin, matrix, [v.numpy() for v in twin.variables if len(v.shape) == 2]


@pytest.mark.parametrize("follows", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_assigned_state_trains_on_as_keras_does(name, follows):
    rng, optimizer, keys = np.random.default_rng(0), OPTIMIZERS[name](), list("abcde")
    twin, matrix, slots = trained_twin(name, rng)
    layer = mxrec.SparseEmbedding(3, optimizer=None if follows else optimizer, keep_strings=True)
    if follows:
        optimizer.iterations.assign(3)
    layer.table.assign(keys, matrix, slots, **{"optimizer": optimizer} if follows else {"steps": 3})
    upstream = rng.normal(size=(5, 3)).astype(np.float32)
    step(layer, lambda: layer(keys) * upstream, optimizer if follows else None)
    twin.apply([tf.constant(upstream)], [matrix])
    assert_close(layer(keys), matrix.numpy())
    assert sorted(layer.table.export(strings=True)[0].numpy()) == [key.encode() for key in keys]


ROW = [[1.0]]


@pytest.mark.parametrize(
    ("own", "arguments", "cause"),
    [
        ("adam", {"optimizer_state": [ROW, ROW]}, "Pass their number as `steps`"),
        ("adam", {"optimizer_state": [ROW], "steps": 1}, "list of 2 array"),
        ("adagrad", {"optimizer_state": np.ones((1, 1))}, "list of 1 array"),
        ("adagrad", {"optimizer_state": [[[np.nan]]]}, "not finite"),
        ("adagrad", {"optimizer_state": [ROW], "optimizer": "sgd"}, "its own optimizer"),
        ("adagrad", {"steps": 1}, "Give that too"),
        (None, {"optimizer_state": [ROW]}, "optimizer=model.optimizer"),
        (
            None,
            {"optimizer_state": [ROW, ROW], "optimizer": optimizers.Adam()},
            "iterations.assign",
        ),
    ],
)
def test_state_that_cannot_be_right_is_refused_and_sets_nothing(own, arguments, cause):
    layer = mxrec.SparseEmbedding(1, optimizer=own)
    with pytest.raises(ValueError, match=cause):
        layer.table.assign([1], ROW, **arguments)
    assert rows(layer) == {}
