"""The ops check their own tensors, as a graph may feed them what the Python layer never would."""

import numpy as np
import pytest
import tensorflow as tf

import mxrec
from mxrec._tf.library import ops
from tests.helpers import assert_close, numbered_layer, on_disk, rows, sgd_layer, step, whole_state

BAGS = tf.ragged.constant([[1, 2], [], [3]], tf.int64)
WORDS = tf.constant([["a", "bb"]])


def traced_ops(layer):
    """Every mxrec op of a graph that uses them all, with the values of its inputs."""
    matrix, optimizer = tf.ones((5, 2)), tf.keras.optimizers.SGD()

    def use_everything():
        weights = tf.ones_like(BAGS, tf.float32)
        with tf.GradientTape() as tape:
            tape.watch([matrix, weights.values])
            loss = mxrec.embedding_bag(matrix, BAGS, per_sample_weights=weights)
            loss += mxrec.embedding_bag_with_indices(matrix, BAGS, mode="max")[0]
        tape.gradient(loss, [matrix, weights.values])
        step(layer, lambda: layer(BAGS.to_sparse(), weights.to_sparse(), [1, 2, 3]), optimizer)
        layer.table.assign([1], [[1.0, 1.0]])
        step(layer, lambda: layer(WORDS), optimizer)
        layer.table.assign(WORDS, tf.ones((1, 2, 2)))
        layer.table.contains([2])
        layer.table.sample(2)
        layer.table.top_k([[1.0, 2.0]], 2, exclude=[[1]])
        layer.table.random_keys(2, seed=1)
        layer.table.remove([2])
        layer.table.set_clock(3)
        layer.table._restore_from_tensors(layer.table._serialize_to_tensors())
        graph = tf.compat.v1.get_default_graph()
        found[:] = [op for op in graph.get_operations() if op.type.startswith("Mxrec")]
        return [list(op.inputs) for op in found]

    found = []
    inputs = tf.function(use_everything)()
    return list(zip(found, inputs, strict=True))


def call(op, inputs):
    rest, arguments, inferred = iter(inputs), {}, set()
    for arg in op.op_def.input_arg:
        inferred |= {arg.type_attr, arg.number_attr, arg.type_list_attr}
        count = op.get_attr(arg.number_attr) if arg.number_attr else None
        if arg.type_list_attr:
            count = len(op.get_attr(arg.type_list_attr))
        arguments[arg.name] = next(rest) if count is None else [next(rest) for _ in range(count)]
    arguments |= {a.name: op.get_attr(a.name) for a in op.op_def.attr if a.name not in inferred}
    getattr(ops, op.type)(**arguments)


def spoil(tensor, rng):
    shape = [rng.integers(0, 4) for _ in range(rng.integers(0, 4))] if rng.random() < 0.5 else None
    shape = tensor.shape if shape is None else shape
    if tensor.dtype == tf.string:
        return tf.fill(shape, "spoiled")
    if tensor.dtype.is_floating:
        return tf.cast(rng.choice([0, 1, np.nan, np.inf], shape), tensor.dtype)
    return tf.cast(rng.choice([0, 1, 2, -1, -2, 7, 2**31, 2**40, -(2**63)], shape), tensor.dtype)


@pytest.mark.parametrize("seed", range(3))
def test_spoiled_inputs_never_crash_and_an_error_changes_nothing(seed, tmp_path):
    rng = np.random.default_rng(seed)
    arguments = [{}, {"access_threshold": 2, "eviction_threshold": 5}, on_disk(tmp_path, 3)][seed]
    optimizer = tf.keras.optimizers.SGD(clipnorm=1.0)
    layer = numbered_layer(combiner="mean", optimizer=optimizer, keep_strings=True, **arguments)
    layer._refuse_integers = lambda: None  # so that one table meets every op
    refused = set()
    calls = traced_ops(layer)
    for op, inputs in calls * 25:
        places = [i for i, tensor in enumerate(inputs) if tensor.dtype != tf.resource]
        if not places:
            continue
        inputs = list(inputs)
        place = rng.choice(places)
        inputs[place] = spoil(inputs[place], rng)
        before = whole_state(layer)
        try:
            call(op, inputs)
        except tf.errors.OpError:
            refused.add(op.type)
            np.testing.assert_equal(whole_state(layer), before)
    assert len(refused) >= 15


def test_a_variable_is_not_a_table():
    with pytest.raises(tf.errors.InvalidArgumentError):
        ops.mxrec_table_stats(tf.Variable(1.0).handle)


@pytest.mark.parametrize(("decays", "expected"), [([], [0.85, 0.85]), ([False, True], [0.9, 0.85])])
def test_a_step_can_leave_out_one_tables_weight_decay(decays, expected):
    optimizer = tf.keras.optimizers.AdamW(0.1, weight_decay=0.5)
    layers = [sgd_layer(optimizer=optimizer, embeddings_initializer="ones") for _ in range(2)]
    with tf.GradientTape() as tape:
        loss = sum(layer([7], training=True) for layer in layers)
    tickets = tape.gradient(loss, [layer.trainable_variables[0] for layer in layers])
    tables, rates = [layer.table.resource_handle for layer in layers], [0.1, 0.1]
    ops.mxrec_table_step(tables, tickets, 1.0, rates, 1, 0, decays=decays)
    assert_close([rows(layer)[7][0] for layer in layers], expected)
