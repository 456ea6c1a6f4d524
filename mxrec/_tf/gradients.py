"""Tells TensorFlow which C++ ops give the gradients of the bag op and of small helper ops."""

from typing import Any

import numpy as np
import tensorflow as tf

from mxrec._tf import tf_internals
from mxrec._tf.library import ops


def is_wanted(op: tf.Operation, index: int) -> bool:
    """Returns False if a tape needs no gradient for this input. `tf.gradients` never says so."""
    return index not in (getattr(op, "skip_input_indices", None) or ())


@tf.RegisterGradient("MxrecBag")
def _bag_gradient(op: tf.Operation, upstream: Any, *_: Any) -> list[Any]:
    arguments = {
        "upstream": tf.convert_to_tensor(upstream),
        "rows": op.outputs[1],
        "offsets": op.inputs[2],
        "weights": op.inputs[3],
        **{name: op.get_attr(name) for name in ("layout", "mode", "weighted")},
    }
    gradient = None
    if is_wanted(op, 0):
        # Copies the shape into the backward graph, which cannot return a tensor of the forward one.
        shape = tf.identity(op.outputs[4])
        indices, values = ops.mxrec_bag_gradient(
            winners=op.outputs[2],
            weight_shape=shape,
            scale_grad_by_freq=op.get_attr("scale_grad_by_freq"),
            **arguments,
        )
        values = tf.cast(values, op.get_attr("dtype"))
        if op.get_attr("sparse"):
            # tf.cond pairs this with the other branch's zeros, whose shape it takes in int32.
            in_graph = isinstance(op, tf.Operation)
            gradient = tf.IndexedSlices(
                values, indices, tf.cast(shape, tf.int32) if in_graph else shape
            )
        else:
            gradient = tf.math.unsorted_segment_sum(values, indices, shape[0])
    of_weights = None
    if op.get_attr("keep_values") and is_wanted(op, 3):
        of_weights = ops.mxrec_bag_weights_gradient(gathered=op.outputs[3], **arguments)
    return [gradient, None, None, of_weights]


@tf.RegisterGradient("MxrecReadVariables")
def _read_variables_gradient(_op: tf.Operation, *gradients: Any) -> Any:
    return gradients


tf_internals.declare_read_only("MxrecReadVariables")
tf_internals.declare_read_only("MxrecTicketsWithNorms")
tf_internals.declare_prunable("MxrecTicketsWithNorms")


@tf.RegisterGradient("MxrecTicketsWithNorms")
def _refuse_second_order(*_: Any) -> None:
    raise ValueError(
        "A table's gradient cannot be differentiated again. Take the inner gradient of dense "
        "weights or of the layer's output only."
    )


@tf.RegisterGradient("MxrecNoteUse")
def _note_use_gradient(op: tf.Operation, upstream: Any) -> list[Any]:
    mark = np.zeros(op.get_attr("features"), np.float32)
    mark[op.get_attr("feature")] = 1
    return [upstream, tf.constant(mark)]


@tf.RegisterGradient("MxrecNoteStrings")
def _note_strings_gradient(op: tf.Operation, ticket: Any) -> list[Any]:
    with tf.device("CPU"):
        return [ops.mxrec_table_park_strings(ticket, *op.inputs[1:]), None, None]


for _op in ("MxrecTableExport", "MxrecTableExportStrings", "MxrecTableSample"):
    tf.no_gradient(_op)
