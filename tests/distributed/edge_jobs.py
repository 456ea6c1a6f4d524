"""More jobs for sharding_test.py: what travels, and steps that go wrong on one rank."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from mxrec import distributed
from mxrec._comm.world import current_world
from mxrec._tf.library import ops
from tests.helpers import sgd_layer, step

RANK, RANKS = distributed.rank_and_size()
FULL = tf.errors.ResourceExhaustedError


def bytes_of(work):
    before = current_world().bytes_sent if RANKS > 1 else 0
    work()
    return current_world().bytes_sent - before if RANKS > 1 else 0


def keys_of(rank, count):
    keys = np.arange(1000)
    return keys[ops.mxrec_key_owners(keys, ranks=RANKS).numpy() == rank][:count]


def one_full_slice():
    """The last rank has no room. Returns what has moved before and after a batch that fits."""
    crowd, found = np.concatenate([keys_of(0, 1), keys_of(RANKS - 1, 3)]), []
    for options, eager in ({}, True), ({}, False), ({"clipnorm": 9.0}, False):
        optimizer = keras.optimizers.SGD(1.0, **options)
        layer = sgd_layer(device_vocabulary_size=2 * RANKS, optimizer=optimizer)
        head = keras.layers.Dense(1, kernel_initializer="ones")
        model = keras.Sequential([keras.Input((), dtype="int64"), layer, head])
        model.compile(distributed.DistributedOptimizer("adam"), "mse", run_eagerly=eager)
        with pytest.raises(FULL, match="slice of device_vocabulary_size"):
            layer.table.assign(crowd, np.ones((4, 1)))
        for ids in crowd, crowd[[0, 1, 2, 2]]:
            try:
                model.train_on_batch(ids, np.ones(4))
            except FULL as error:
                assert ("No table has changed" in error.message) == (RANK < RANKS - 1)
            stored = int(np.sum(layer.table.contains(crowd)))
            found.append((stored, int(model.optimizer.iterations), bool(head.bias[0] != 0)))
    return found


def a_rank_without_batches():
    """Only rank 0 has samples. The weights do not learn, so losses can be compared."""
    found = []
    for eager in False, True:
        ids = keras.Input((), dtype="int64")
        frozen = keras.optimizers.SGD(0.0)
        rows = mxrec.SparseEmbedding(2, optimizer=frozen, seed=0, activity_regularizer="l2")(ids)
        normalize = keras.layers.BatchNormalization(momentum=0.5)
        head = keras.layers.Dense(1, kernel_initializer="ones", kernel_regularizer="l2")
        model = keras.Model(ids, head(normalize(rows)))
        optimizer = distributed.DistributedOptimizer(keras.optimizers.SGD(0.0))
        model.compile(optimizer, "mse", run_eagerly=eager)
        count = 8 * (RANK == 0)
        data = tf.data.Dataset.from_tensor_slices((np.arange(count), np.ones(count))).batch(4)
        callbacks = [mxrec.callbacks.Distributed()]
        history = model.fit(distributed.join(data), verbose=0, shuffle=False, callbacks=callbacks)
        found += [*history.history["loss"], *np.concatenate(normalize.get_weights()[2:])]
    return found


def a_large_dense_embedding():
    layer = keras.layers.Embedding(500_000, 16, embeddings_initializer="zeros")
    model = keras.Sequential([keras.Input((), dtype="int64"), layer])
    optimizer = keras.optimizers.SGD(8.0 * RANKS, loss_scale_factor=4.0)
    model.compile(distributed.DistributedOptimizer(optimizer), "mse")
    sent = bytes_of(lambda: model.train_on_batch(np.array([RANK, 499_999]), np.ones((2, 16))))
    table = layer.embeddings.numpy()
    return sent, {int(row): table[row].mean() for row in np.flatnonzero(table.any(1))}


def on_the_wire():
    """For each format: a step's bytes, the rows that it read, and those that it left."""
    found, keys = {}, np.arange(2000)
    values = np.random.default_rng(0).normal(size=(2000, 64)).astype(np.float32)
    for dtype in "float32", "bfloat16":
        mxrec.terminate()
        mxrec.init(timeout=120, wire_dtype=dtype)
        layer = sgd_layer(64)
        layer.table.assign(keys, values)
        read = layer(keys, training=True).numpy()
        np.testing.assert_array_equal(layer(keys), values)
        sent = bytes_of(
            lambda layer=layer: step(layer, lambda: layer(keys, training=True) * 3 * values)
        )
        found[dtype] = sent, read, layer.table.lookup(keys).numpy()
    mxrec.terminate()
    return values, found


def a_gradient_of_an_earlier_lookup():
    """By the step, the owners have served another, and have lost a row that they had served."""
    layer = sgd_layer()
    layer.table.assign(range(6), np.ones((6, 1)))
    for later in [], [4, 5]:
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer([0, 1, 1, 2]))
            if later:
                layer(later)
        layer.table.remove([0])
        layer.table.assign([9], [[9.0]])
        mxrec.apply_table_gradients(
            zip(tape.gradient(loss, layer.weights), layer.weights, strict=True)
        )
    return layer.table.lookup([0, 1, 2, 3, 4, 9]).numpy().ravel().tolist()


def wrapped_twice():
    layer, weight = sgd_layer(), keras.Variable(np.float32(0))
    inner = distributed.DistributedOptimizer(keras.optimizers.SGD(1.0))
    optimizer = distributed.DistributedOptimizer(keras.optimizers.LossScaleOptimizer(inner, 8.0))
    with tf.GradientTape() as tape:
        loss = optimizer.scale_loss(tf.reduce_sum(layer([1])) + weight)
    optimizer.apply(tape.gradient(loss, [*layer.weights, weight]), [*layer.weights, weight])
    return float(layer([1])[0, 0]), float(weight.numpy())


def clipped_by_a_subclass():
    """Each rank knows only its own share's norm, so the ranks would clip by different factors."""

    class Clipping(keras.optimizers.SGD):
        def apply(self, grads, trainable_variables=None):
            super().apply(tf.clip_by_global_norm(grads, 1.0)[0], trainable_variables)

    layer = sgd_layer()
    try:
        step(layer, lambda: 4 * layer([1]), distributed.DistributedOptimizer(Clipping()))
    except tf.errors.FailedPreconditionError as error:
        return "global_clipnorm" in error.message and not layer.table.contains([1])[0]
    return float(layer([1])[0, 0])


def batches_of_uneven_sizes():
    """Rank 0 has two batches of 4 samples, and the last rank has one sample. Each is a key."""
    found = []
    for eager in False, True:
        layer, head = sgd_layer(), keras.layers.Dense(1, kernel_initializer="ones")
        model = keras.Sequential([keras.Input((), dtype="int64"), layer, head])
        optimizer = distributed.DistributedOptimizer(keras.optimizers.SGD(0.125))
        model.compile(optimizer, "mse", run_eagerly=eager)
        keys = np.arange(8) if RANK == 0 else np.arange(8, 8 + (RANK == RANKS - 1))
        data = tf.data.Dataset.from_tensor_slices((keys, np.ones(len(keys)))).batch(4)
        model.fit(distributed.join(data), verbose=0, shuffle=False)
        loss = model.evaluate(np.array([RANK]), np.array([RANK]), verbose=0)
        found.append([*layer(np.array([0, 8, 4]))[:, 0].numpy(), head.bias.numpy()[0], loss])
    return found


def a_tape_outside_the_function_that_looks_up():
    layer = sgd_layer(embeddings_initializer="ones")
    with pytest.raises(ValueError, match="training=True"):
        step(layer, lambda: tf.function(lambda: layer([1]))())
    step(layer, lambda: tf.function(lambda: layer([1], training=True) ** 2)())
    return float(layer([1])[0, 0])


def a_few_times_far_ahead():
    layer, keys = sgd_layer(eviction_threshold=7 * 86_400), np.arange(10) + 10 * RANK
    times = np.where(keys == 0, 2**31 - 1, 1_700_000_000 + keys)
    step(layer, lambda: layer(keys, timestamps=times, training=True))
    return int(layer.table.evict()), layer.table.stats()["clock"] - 1_700_000_000


def twins():
    from tests.twins import running

    return sum(running.run_seed(seed).done for seed in range(5 * RANKS, 5 * RANKS + 5))


JOBS = (
    one_full_slice,
    a_rank_without_batches,
    a_large_dense_embedding,
    on_the_wire,
    a_gradient_of_an_earlier_lookup,
    wrapped_twice,
    clipped_by_a_subclass,
    batches_of_uneven_sizes,
    a_tape_outside_the_function_that_looks_up,
    a_few_times_far_ahead,
    twins,
)
