"""A job for sharding_test.py: those of RecSDK's arguments to which ranks matter."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from mxrec import distributed
from tests.helpers import step

RANK, RANKS = distributed.rank_and_size()
SUM, MEAN = "sum_gradients", "sum_gradients_and_div_by_ranksize"
KEYS = np.arange(6)


def create(name, **arguments):
    return mxrec.create_table(tf.int64, 2, name, tf.ones_initializer(), **arguments)


def batch_of(rank, number):
    """Ids, and the gradient of each one's row."""
    random = np.random.default_rng([rank, number])
    return random.choice(KEYS, 9), random.normal(size=(9, 2)).astype(np.float32)


def summed_gradient(number):
    total = np.zeros((len(KEYS), 2), np.float32)
    for rank in range(RANKS):
        np.add.at(total, *batch_of(rank, number))
    return total


def stepped(model_optimizer, run, cases, accumulation=1):
    """Adagrad and its clipping see the size of a gradient, which no learning rate could undo."""

    def adagrad():
        return keras.optimizers.Adagrad(0.5, clipnorm=5.0)

    model = keras.Layer()
    model.tables = [
        create(f"t{i}", init_param=3, all2all_gradients_op=op, is_dp=is_dp, optimizer=adagrad())
        for i, (op, is_dp) in enumerate(cases)
    ]
    optimizer = distributed.DistributedOptimizer(model_optimizer)

    @run
    def train(ids, upstream):
        tables = model.tables
        step(model, lambda: [mxrec.sparse_lookup(t, ids) * upstream for t in tables], optimizer)

    for number in range(2):
        train(*batch_of(RANK, number))
    gradients = np.reshape([summed_gradient(n) for n in range(2)], (-1, accumulation, 6, 2))
    for layer, (op, _) in zip(model.tables, cases, strict=True):
        expected, reference = keras.Variable(np.full((6, 2), 3, np.float32)), adagrad()
        for gradient in gradients.mean(1):
            reference.apply([tf.constant(gradient / (1 if op == SUM else RANKS))], [expected])
        yield mxrec.sparse_lookup(layer, KEYS).numpy(), expected.numpy()


def by_default():
    layer = create("left_out", optimizer=keras.optimizers.SGD(1.0))
    ids, upstream = batch_of(RANK, 0)
    step(layer, lambda: mxrec.sparse_lookup(layer, ids) * upstream)
    return mxrec.sparse_lookup(layer, KEYS).numpy(), 1 - summed_gradient(0)


def largest_initial_values():
    """Each rank of RecSDK fills a matrix of its own slice."""
    scaling, size = tf.compat.v1.variance_scaling_initializer(distribution="uniform"), 300 * RANKS
    for is_dp, fan_in in (False, 300), (True, size):
        layer = mxrec.create_table(
            tf.int64, 50, "scaled", scaling, size, is_dp=is_dp, all2all_gradients_op=SUM
        )
        yield (
            np.max(mxrec.sparse_lookup(layer, np.arange(200), is_train=True)),
            np.max(scaling((fan_in, 50))),
        )


def recsdk_arguments():
    """Pairs of what was found and what a reference gives: of steps, and of initial values."""
    mxrec.terminate()
    with pytest.raises(ValueError, match="rank_size=1"):
        mxrec.init(use_mpi=False, rank_size=1)
    mxrec.init(timeout=120, use_mpi=True, rank_id=RANK, rank_size=RANKS, train_steps=1)
    # These exchange their gradients at different points of a step.
    plain = keras.optimizers.SGD()
    accumulating = keras.optimizers.SGD(gradient_accumulation_steps=2, loss_scale_factor=8.0)
    steps = [
        *stepped(plain, tf.function, [(SUM, False), (MEAN, False)]),
        *stepped(accumulating, lambda function: function, [(SUM, True)], accumulation=2),
        by_default(),
    ]
    return steps, list(largest_initial_values())
