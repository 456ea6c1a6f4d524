"""Runs exchanges between ranks as ops, in the order in which the program makes them."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from mxrec._comm.transport import Transport
from mxrec._comm.world import World, joined_world
from mxrec._tf import keras_internals, library


@functools.cache
def _turn() -> tf.Variable:
    with keras_internals.creating_state():
        return tf.Variable(0, trainable=False, dtype=tf.int64, name="mxrec_exchanges")


@functools.cache
def _connected(world: World) -> Transport:
    transport = Transport(world)
    ctypes.CDLL(library.PATH).MxrecConnect(ctypes.byref(transport.calls))
    return transport


def in_turn(op: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Calls an op that talks to other ranks.

    Each such op runs between a read and a write of one variable. TensorFlow keeps a variable's
    accesses in program order, through nested functions and control flow too. So every rank runs its
    exchanges in the same order, however its threads are scheduled.
    """
    _connected(joined_world())
    with tf.device("CPU"):
        if tf.executing_eagerly():
            return op(*arguments, **keywords)
        turn = _turn().read_value()
        with tf.control_dependencies([turn]):
            result = op(*arguments, **keywords)
        with tf.control_dependencies(tf.nest.flatten(result)[:1]):
            _turn().assign(turn + 1, read_value=False)
    return result


def numpy_in_turn(
    function: Callable[..., Sequence[Any]], inputs: list[Any], dtypes: list[Any]
) -> list[Any]:
    """Calls a NumPy function that talks to other ranks, in the order that `in_turn` keeps."""
    return tf.nest.flatten(in_turn(tf.numpy_function, function, inputs, dtypes))
