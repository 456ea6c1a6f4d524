"""The mean over all ranks of the gradients of dense weights. Each rank gets the same bits."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from mxrec._comm.transport import DENSE_OP
from mxrec._comm.world import joined_world
from mxrec._table import exchanges
from mxrec._tf.in_turn import numpy_in_turn

# A smaller weight's whole gradient costs less than the two more exchanges of its rows.
_LEAST_BY_ROWS = 2**16


def add_up(flat: tf.Tensor) -> tf.Tensor:
    world = joined_world()
    return numpy_in_turn(lambda own: [world.all_reduce(DENSE_OP, own)], [flat], [flat.dtype])[0]


def of_tensors(tensors: list[tf.Tensor], add: Callable[[tf.Tensor], tf.Tensor]) -> list[tf.Tensor]:
    """They travel as one vector, which `add` sums over the ranks."""
    if not tensors:
        return []
    dtype = tf.float64 if any(tensor.dtype == tf.float64 for tensor in tensors) else tf.float32
    total = add(tf.concat([tf.reshape(tf.cast(tensor, dtype), [-1]) for tensor in tensors], 0))
    parts = tf.split(total / joined_world().size, [tf.size(tensor) for tensor in tensors])
    return [
        tf.cast(tf.reshape(part, tf.shape(tensor)), tensor.dtype)
        for part, tensor in zip(parts, tensors, strict=True)
    ]


def goes_by_rows(gradient: Any, variable: Any) -> bool:
    return isinstance(gradient, tf.IndexedSlices) and math.prod(variable.shape) >= _LEAST_BY_ROWS


def of_rows(gradient: tf.IndexedSlices) -> tf.Tensor:
    """Only the rows that some rank has touched travel. Not every optimizer would take slices."""
    ranks = joined_world().size

    def gather(*arrays: np.ndarray) -> list[np.ndarray]:
        return [exchanges.send_rows("dense rows", each, [slice(None)] * ranks) for each in arrays]

    with tf.device("CPU"):
        distinct, places = tf.unique(gradient.indices)
        own = [distinct, tf.math.unsorted_segment_sum(gradient.values, places, tf.size(distinct))]
        indices, values = numpy_in_turn(gather, own, [each.dtype for each in own])
        values = tf.ensure_shape(values, [None, *gradient.values.shape[1:]]) / ranks
        indices = tf.ensure_shape(indices, [None])
        return tf.math.unsorted_segment_sum(values, indices, gradient.dense_shape[0])
