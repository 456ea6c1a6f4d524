"""Tells TensorFlow which C++ ops give the gradients of the two lookup ops."""

from typing import Any

import tensorflow as tf

from mxrec._library import ops


def _is_wanted(op: tf.Operation, index: int) -> bool:
    """A tape says which inputs lead to no source; `tf.gradients` does not."""
    return index not in (getattr(op, "skip_input_indices", None) or ())


def _bag_arguments(op: tf.Operation, upstream: Any, offsets_input: int) -> dict[str, Any]:
    return {
        "upstream": tf.convert_to_tensor(upstream),
        "rows": op.outputs[1],
        "offsets": op.inputs[offsets_input],
        "weights": op.inputs[offsets_input + 1],
        **{name: op.get_attr(name) for name in ("layout", "mode", "weighted")},
    }


def _weights_gradient(op: tf.Operation, index: int, arguments: dict[str, Any]) -> tf.Tensor | None:
    if not (op.get_attr("keep_values") and _is_wanted(op, index)):
        return None
    return ops.mxrec_bag_weights_gradient(gathered=op.outputs[3], **arguments)


@tf.RegisterGradient("MxrecBag")
def _bag_gradient(op: tf.Operation, upstream: Any, *_: Any) -> list[Any]:
    arguments = _bag_arguments(op, upstream, offsets_input=2)
    gradient = None
    if _is_wanted(op, 0):
        # Copied into the backward graph, which cannot return a tensor of the forward one.
        shape = tf.identity(op.outputs[4])
        indices, values = ops.mxrec_bag_gradient(
            winners=op.outputs[2],
            weight_shape=shape,
            scale_grad_by_freq=op.get_attr("scale_grad_by_freq"),
            **arguments,
        )
        values = tf.cast(values, op.get_attr("dtype"))
        if op.get_attr("sparse"):
            gradient = tf.IndexedSlices(values, indices, shape)
        else:
            gradient = tf.math.unsorted_segment_sum(values, indices, shape[0])
    return [gradient, None, None, _weights_gradient(op, 3, arguments)]


@tf.RegisterGradient("MxrecTableLookup")
def _table_lookup_gradient(op: tf.Operation, upstream: Any, *_: Any) -> list[Any]:
    arguments = _bag_arguments(op, upstream, offsets_input=3)
    ticket = None
    if op.get_attr("anchored") and _is_wanted(op, 1):
        ticket = ops.mxrec_table_park(
            op.inputs[0], winners=op.outputs[2], keys=op.inputs[2], epoch=op.outputs[4], **arguments
        )
    return [None, ticket, None, None, _weights_gradient(op, 4, arguments), None]


tf.no_gradient("MxrecTableExport")
