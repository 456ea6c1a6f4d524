"""Training in a hand-written GradientTape loop."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import optimizers
from tensorflow.python.eager import context

import mxrec
from tests.helpers import assert_close, eager_and_traced, numbered_layer, rows, sgd_layer, step


def gradient(layer, loss):
    with tf.GradientTape() as tape:
        value = tf.reduce_sum(loss())
    return tape.gradient(value, layer.trainable_variables)


@eager_and_traced
def test_a_loop_that_never_says_training_still_trains(run):
    layer, optimizer = sgd_layer(), optimizers.Adam()

    def train():
        tickets = gradient(layer, lambda: layer([3]))
        optimizer.apply_gradients(zip(tickets, layer.trainable_weights, strict=True))

    run(train)()
    assert rows(layer) == {3: [-1]}


@eager_and_traced
def test_all_lookups_of_a_table_make_one_step(run):
    layer, optimizer = sgd_layer(), optimizers.SGD()
    run(step)(layer, lambda: tf.reduce_sum(layer([1])) + tf.reduce_sum(layer([[1, 2]])), optimizer)
    assert rows(layer) == {1: [-2], 2: [-1]}
    assert layer.table.stats()["steps"] == 1


@eager_and_traced
def test_extra_gradient_calls_change_nothing(run):
    layer, optimizer = sgd_layer(), optimizers.SGD()

    def train():
        with tf.GradientTape(persistent=True) as tape:
            output = layer([1])
            other = 100 * output
        looked_at = tape.gradient(other, layer.weights)
        size = layer.table.size()
        optimizer.apply(tape.gradient(output, layer.weights), layer.weights)
        return size, looked_at, tape.gradient(other, layer.weights)

    assert run(train)()[0] == 0
    assert rows(layer) == {1: [-1]}


def test_gradients_can_be_added_and_scaled_by_hand():
    layer = sgd_layer()
    (first,), (second,) = (
        gradient(layer, lambda: layer([1])),
        gradient(layer, lambda: layer([1, 2])),
    )
    optimizers.SGD().apply([0.5 * first - 3 * second], layer.weights)
    assert rows(layer) == {1: [2.5], 2: [3]}


@eager_and_traced
@pytest.mark.parametrize("applies_clipped", [True, False])
def test_a_norm_that_is_taken_by_hand_is_the_true_one(run, applies_clipped):
    layer, optimizer = sgd_layer(padding_idx=0), optimizers.SGD()

    def train():
        tickets = gradient(layer, lambda: 1000 * layer([1, 0, 1]) + 1000 * layer([1]) / 3)
        if applies_clipped:
            clipped, norm = tf.clip_by_global_norm([*tickets, [4000.0]], 1.0)
            optimizer.apply(clipped[:1], layer.weights)
            return norm
        optimizer.apply(tickets, layer.weights)
        return tf.linalg.global_norm([*tickets, [4000.0]])

    assert_close(run(train)(), 5000)
    assert_close(rows(layer)[1], [-0.6 if applies_clipped else -3000])


def test_the_gradients_of_a_graph_have_the_true_norm_too():
    layer = sgd_layer(2)
    variables = [layer.weights[0].value]
    norm = tf.function(lambda: tf.norm(tf.gradients(layer([1]) * [3.0, 4.0], variables)[0]))
    assert_close(norm(), 5)


@pytest.mark.parametrize("scales", [False, True])
def test_a_graph_computes_no_norm_that_nothing_reads(scales):
    layer, optimizer = sgd_layer(), optimizers.SGD()
    optimizer = optimizers.LossScaleOptimizer(optimizer) if scales else optimizer
    train = tf.function(lambda: step(layer, lambda: layer([1]), optimizer))
    context.enable_run_metadata()
    try:
        train()
        functions = context.export_run_metadata().function_graphs
    finally:
        context.disable_run_metadata()
    ran = {node.op for f in functions for graph in f.partition_graphs for node in graph.node}
    assert "MxrecTablePark" in ran and "MxrecTicketsWithNorms" not in ran


@eager_and_traced
def test_clipping_values_by_hand_is_refused_if_it_could_change_any(run):
    layer, optimizer = sgd_layer(name="items"), optimizers.SGD()

    @run
    def train(factor):
        (ticket,) = gradient(layer, lambda: factor * layer([1]))
        optimizer.apply([tf.clip_by_value(ticket, -1, 1)], layer.weights)

    train(tf.constant(0.5))
    with pytest.raises(tf.errors.FailedPreconditionError, match=r"'items' was clipped.*clipvalue"):
        train(tf.constant(1000.0))
    assert_close(rows(layer)[1], [-0.5])


@eager_and_traced
def test_accumulated_gradients_merge_before_the_update(run):
    layer = sgd_layer(optimizer=optimizers.Adagrad(1.0, initial_accumulator_value=0))
    optimizer = optimizers.SGD(gradient_accumulation_steps=2)
    train = run(lambda scale: step(layer, lambda: scale * layer([5]), optimizer))
    train(tf.constant(1.0))
    assert rows(layer) == {}
    train(tf.constant(2.0))
    assert_close(rows(layer)[5], [-1])


@eager_and_traced
@pytest.mark.parametrize(
    "make",
    [
        lambda: optimizers.LossScaleOptimizer(optimizers.SGD(), initial_scale=1024.0),
        lambda: optimizers.SGD(loss_scale_factor=1024.0),
    ],
    ids=["dynamic", "fixed"],
)
def test_loss_scaling_is_undone_and_an_overflow_changes_nothing(run, make):
    layer, optimizer = sgd_layer(), make()
    train = run(lambda scale: step(layer, lambda: scale * layer([1]), optimizer))
    for scale, expected in [(1.0, -1), (np.inf, -1), (1.0, -2)]:
        train(tf.constant(scale))
        assert rows(layer) == {1: [expected]}


@eager_and_traced
def test_accumulation_under_a_loss_scale_that_changes(run):
    layer = sgd_layer()
    inner = optimizers.SGD(gradient_accumulation_steps=3)
    optimizer = optimizers.LossScaleOptimizer(inner, initial_scale=8.0, dynamic_growth_steps=1)
    train = run(lambda scale: step(layer, lambda: scale * layer([1]), optimizer))
    for scale in (3.0, np.nan, 6.0, 12.0):
        train(tf.constant(scale))
    assert_close(rows(layer)[1], [-7])


@eager_and_traced
def test_two_losses_with_two_optimizers(run):
    layer = sgd_layer()
    first, second = optimizers.Adam(), optimizers.SGD(loss_scale_factor=64.0)

    def train():
        with tf.GradientTape(persistent=True) as tape:
            output = layer([1, 2])
            losses = output[0], second.scale_loss(10 * output[1])
        tickets = [tape.gradient(loss, layer.weights) for loss in losses]
        first.apply(tickets[0], layer.weights)
        second.apply(tickets[1], layer.weights)

    run(train)()
    assert rows(layer) == {1: [-1], 2: [-10]}


@eager_and_traced
def test_lookups_in_a_while_loop(run):
    layer, optimizer = numbered_layer(), optimizers.SGD()

    def loss(count):
        def body(i, total):
            return i + 1, total + tf.reduce_sum(layer(tf.stack([i, 0])) ** 2) / 4

        return tf.while_loop(lambda i, _: i < count, body, (1, 0.0))[1]

    run(lambda count: step(layer, lambda: loss(count), optimizer))(tf.constant(4))
    assert_close(layer.table.lookup(range(5))[:, 1], [0, 5, 10, 15, 40])
    assert layer.table.stats()["steps"] == 1


@eager_and_traced
def test_lookups_in_a_cond(run):
    layer, optimizer = sgd_layer(), optimizers.SGD()

    def loss(branch):
        inner = tf.cond(branch > 0, lambda: layer([1]), lambda: 2 * layer([2]))
        return tf.cond(branch < 2, lambda: inner, lambda: 0 * layer([1]))

    train = run(lambda branch: step(layer, lambda: loss(branch), optimizer))
    for branch, expected in [(1, {1: [-1]}), (0, {1: [-1], 2: [-2]}), (2, {1: [-1], 2: [-2]})]:
        train(tf.constant(branch))
        assert rows(layer) == expected


def test_a_tape_outside_a_traced_function():
    layer = sgd_layer(combiner="max")
    traced = tf.function(layer)
    step(layer, lambda: traced(tf.constant([[1], [1]])))
    assert rows(layer) == {1: [-2]}


def test_a_recomputed_lookup_trains_once():
    layer = sgd_layer()
    step(layer, lambda: tf.recompute_grad(lambda x: x * layer([1]))(tf.constant(3.0)))
    assert rows(layer) == {1: [-3]}


@eager_and_traced
def test_a_recomputed_lookup_reads_a_new_key_alike_in_both_passes(run):
    layer, optimizer = sgd_layer(embeddings_initializer="ones"), optimizers.SGD()
    scaled = tf.recompute_grad(lambda x: x * layer([1]))
    assert run(scaled)(tf.constant(3.0)) == 0
    run(step)(layer, lambda: scaled(tf.constant(3.0)) ** 2, optimizer)
    assert rows(layer) == {1: [1 - 18]}


def test_a_gradient_follows_its_key_when_rows_move():
    layer = numbered_layer([1, 2])
    tickets = gradient(layer, lambda: layer([1, 2]))
    layer.table.remove([1])
    layer.table.assign([3], [[3, 30]])
    optimizers.SGD().apply(tickets, layer.weights)
    assert rows(layer) == {1: [-1, -1], 2: [1, 19], 3: [3, 30]}


def test_a_gradient_is_applied_once():
    layer, optimizer = sgd_layer(), optimizers.SGD()
    tickets = gradient(layer, lambda: layer([1]))
    optimizer.apply(tickets, layer.weights)
    with pytest.raises(tf.errors.FailedPreconditionError, match="applied already"):
        optimizer.apply(tickets, layer.weights)
    assert rows(layer) == {1: [-1]}


def test_a_table_refuses_the_gradient_of_another():
    first, second = sgd_layer(), sgd_layer()
    tickets = gradient(first, lambda: first([1]))
    gradient(second, lambda: second([2]))
    with pytest.raises(tf.errors.FailedPreconditionError, match="another variable"):
        optimizers.SGD().apply(tickets, second.weights)


def test_unapplied_gradients_are_bounded_and_expire():
    mxrec.init(max_pending_bytes=100_000)
    layer = sgd_layer(16)
    tickets = [gradient(layer, lambda: layer(np.arange(100))) for _ in range(40)]
    assert 0 < layer.table.stats()["gradient_bytes"] <= 100_000
    with pytest.raises(tf.errors.FailedPreconditionError, match="max_pending_bytes"):
        optimizers.SGD().apply(tickets[0], layer.weights)
    optimizers.SGD().apply(tickets[-1], layer.weights)
    assert layer.table.size() == 100


def test_updating_the_anchor_as_a_plain_variable_is_an_error():
    layer = sgd_layer()
    (ticket,) = gradient(layer, lambda: layer([1]))
    with pytest.raises(ValueError, match="Keras 3 optimizer"):
        layer.weights[0].assign_sub(0.1 * ticket)
    layer.weights[0].value.assign_sub(0.1 * ticket)
    with pytest.raises(tf.errors.FailedPreconditionError, match="Keras 3 optimizer"):
        layer([1])


def test_is_grad_false_takes_no_gradient_but_weights_still_do():
    layer = numbered_layer(combiner="sum", is_grad=False)
    weights = tf.Variable([[1.0, 1.0]])
    with tf.GradientTape() as tape:
        output = layer([[1, 2]], weights)
    assert layer.trainable_variables == []
    assert_close(tape.gradient(output, weights), [[11, 22]])
    layer.trainable = True
    assert layer.trainable_variables == []


@eager_and_traced
def test_training_only_the_head_over_a_traced_model_holds_no_gradient(run):
    layer, head = sgd_layer(4), keras.layers.Dense(1)
    model = keras.Sequential([keras.Input((), dtype="int64"), layer, head])
    traced, optimizer = tf.function(model), keras.optimizers.SGD()
    train = run(lambda: step(head, lambda: traced(tf.range(9, dtype=tf.int64)), optimizer))
    for _ in range(3):
        train()
    assert (layer.table.stats()["gradient_bytes"], rows(layer)) == (0, {})
    assert head.bias.numpy() != 0
