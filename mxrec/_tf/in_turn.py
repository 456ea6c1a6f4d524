"""Runs exchanges between ranks as ops, in the order in which the program makes them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from mxrec._tf import keras_internals


@functools.cache
def _turn() -> tf.Variable:
    with keras_internals.creating_state():
        return tf.Variable(0, trainable=False, dtype=tf.int64, name="mxrec_exchanges")


def in_turn(
    function: Callable[..., Sequence[Any]], inputs: list[Any], dtypes: list[Any]
) -> list[Any]:
    """Runs a NumPy function that talks to other ranks.

    Each such call reads one variable and then writes it. TensorFlow keeps a variable's accesses in
    program order, through nested functions and control flow too, so every rank has one order of
    exchanges however its threads are scheduled.
    """

    def run(turn: np.ndarray, *arrays: np.ndarray) -> list[Any]:
        return [turn + 1, *function(*arrays)]

    with tf.device("CPU"):
        turn, *outputs = tf.nest.flatten(
            tf.numpy_function(run, [_turn().read_value(), *inputs], [tf.int64, *dtypes])
        )
        _turn().assign(turn, read_value=False)
    return outputs
