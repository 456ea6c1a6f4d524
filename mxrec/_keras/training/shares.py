"""Weighs each rank's gradients by its share of a step's samples.

A loss is a mean over one rank's batch. The plain mean of the ranks' losses equals the loss of the
joined batch only if all batches have the same size, which the last ones of an epoch seldom do.
"""

import contextvars
import weakref
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mxrec._comm.world import current_world, joined_world
from mxrec._config.table_config import SUM_OF_RANKS
from mxrec._keras.anchor import table_of
from mxrec._tf import tf_internals
from mxrec._tf.in_turn import numpy_in_turn

# The number of samples in the last loss that a tape recorded. In eager mode `_eager` holds it. For
# a graph, `_traced` holds the name of the tensor that has it.
_eager: contextvars.ContextVar[tf.Tensor | None] = contextvars.ContextVar("samples", default=None)
_traced: weakref.WeakKeyDictionary[tf.Graph, str] = weakref.WeakKeyDictionary()


def note_loss(loss: keras.losses.Loss, predictions: Any, sample_weight: Any) -> None:
    is_mean = loss.reduction not in ("sum", "none", None)
    if not (is_mean and current_world() and tf_internals.is_any_tape_recording()):
        return
    if loss.reduction == "mean_with_sample_weight" and sample_weight is not None:
        count = tf.reduce_sum(sample_weight)
    else:
        first = tf.nest.flatten(predictions)[0]
        shape = [first.nrows()] if isinstance(first, tf.RaggedTensor) else tf.shape(first)
        count = tf.reduce_prod(shape[:1])
    count = tf.stop_gradient(tf.cast(count, tf.float64))
    if tf.executing_eagerly():
        _eager.set(count)
    else:
        _traced[count.graph] = count.name


def _count(last: bool) -> tf.Tensor | None:
    if tf.executing_eagerly():
        count = _eager.get()
        _eager.set(None if last else count)
        return count
    graph = tf.compat.v1.get_default_graph()
    return graph.get_tensor_by_name(_traced[graph]) if graph in _traced else None


def weighed(gradients: Sequence[Any], variables: Sequence[Any], last: bool = True) -> list[Any]:
    """Scales the gradients by this rank's share of the step's samples.

    They are scaled only under mpirun, and only if they come from one of Keras's losses.

    `last` says that no more gradients of that loss will follow.
    """
    if (count := _count(last)) is None:
        return list(gradients)
    world = joined_world()

    def weight_of(own: np.ndarray) -> list[np.ndarray]:
        total = world.all_reduce("batch sizes", np.asarray(own))
        return [np.asarray(own * world.size / total if total else 1.0, np.float64)]

    weight = tf.ensure_shape(numpy_in_turn(weight_of, [count], [tf.float64])[0], ())

    def is_averaged(variable: Any) -> bool:
        if (table := table_of(variable)) is not None:
            return table.config.all2all_gradients_op != SUM_OF_RANKS
        return not getattr(variable, "overwrite_with_gradient", False)

    return [
        tf.scalar_mul(tf.cast(weight, g.dtype), g) if g is not None and is_averaged(v) else g
        for g, v in zip(gradients, variables, strict=True)
    ]
