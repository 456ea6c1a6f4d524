"""Tells TensorFlow which C++ ops give the gradients of the lookup ops."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from mxrec._tf import tapes, tf_internals
from mxrec._tf.library import ops

# The attributes that a table lookup shares with its gradient. See cc/ops/features.h.
_FEATURE_ATTRIBUTES = "layouts", "modes", "weighted", "timed", "anchored", "joined"


def _is_wanted(op: tf.Operation, index: int) -> bool:
    """A tape says which inputs lead to no source; `tf.gradients` does not."""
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
            # tf.cond pairs this with the other branch's zeros, whose shape it takes in int32.
            in_graph = isinstance(op, tf.Operation)
            gradient = tf.IndexedSlices(
                values, indices, tf.cast(shape, tf.int32) if in_graph else shape
            )
        else:
            gradient = tf.math.unsorted_segment_sum(values, indices, shape[0])
    of_weights = None
    if op.get_attr("keep_values") and _is_wanted(op, 3):
        of_weights = ops.mxrec_bag_weights_gradient(gathered=op.outputs[3], **arguments)
    return [gradient, None, None, of_weights]


def _split(tensors: Iterable[Any], *sizes: int) -> list[list[Any]]:
    """Cuts an op's flat inputs or outputs into its first arguments."""
    rest = iter(tensors)
    return [list(itertools.islice(rest, size)) for size in sizes]


@tf.RegisterGradient("MxrecTableLookup")
def _table_lookup_gradient(op: tf.Operation, *gradients: Any) -> list[Any]:
    count, outputs = op.get_attr("N"), op.get_attr("outputs_count")
    lists = (op.get_attr(f"{name}_count") for name in ("offsets", "weights", "times", "anchors"))
    sizes = [count, count, *lists]
    tables, keys, offsets, weights, times, anchors = _split(op.inputs, *sizes)
    *_, weights_at, _, anchors_at = _split(range(len(op.inputs)), *sizes)
    _, rows, winners, gathered, (epochs,) = _split(
        op.outputs, outputs, count, count, len(weights), 1
    )
    upstream = [tf.convert_to_tensor(gradient) for gradient in gradients[:outputs]]
    features = {name: op.get_attr(name) for name in _FEATURE_ATTRIBUTES}

    result: list[Any] = [None] * len(op.inputs)
    unwanted = tapes.unwanted(anchors)
    wanted = [_is_wanted(op, i) and not no for i, no in zip(anchors_at, unwanted, strict=True)]
    if any(wanted):
        _refuse_unseen_tape(op)
        used = gradients[-1] if outputs > 1 else np.ones(count, np.float32)
        if not all(wanted):
            kept = np.zeros(count, np.float32)
            kept[np.flatnonzero(features["anchored"])] = wanted
            used = used * kept
        tickets = ops.mxrec_table_park(
            *(tables, keys, offsets, weights, times, upstream, rows, winners, epochs, used),
            anchors_count=len(anchors_at),
            **features,
        )
        for index, ticket in itertools.compress(zip(anchors_at, tickets, strict=True), wanted):
            result[index] = ticket

    ends = np.cumsum([0, *op.get_attr("dims")])
    for i, layout in enumerate(features["layouts"]):
        own_offsets = (
            offsets.pop(0) if tf.compat.as_str(layout) == "splits" else np.zeros(0, np.int64)
        )
        if not features["weighted"][i]:
            continue
        index, own_weights, own_gathered = weights_at.pop(0), weights.pop(0), gathered.pop(0)
        if op.get_attr("keep_values")[i] and _is_wanted(op, index):
            own = upstream[0][..., ends[i] : ends[i + 1]] if outputs < count else upstream[i]
            with tf.device("CPU"):
                result[index] = ops.mxrec_bag_weights_gradient(
                    *(own, rows[i], own_offsets, own_weights, own_gathered),
                    layout=layout,
                    mode=features["modes"][i],
                    weighted=True,
                )
    return result


def _refuse_unseen_tape(op: tf.Operation) -> None:
    """A row's owner is asked for it before the lookup's kernel can tell that a tape records."""
    if any(op.get_attr("remote")) and op.get_attr("training_if_recorded"):
        raise ValueError(
            "A gradient is taken of a sharded lookup that was traced apart from its tape, so keys "
            "without a row have read default_value, not their initial values. Call the layer "
            "with training=True."
        )


@tf.RegisterGradient("MxrecReadVariables")
def _read_variables_gradient(_op: tf.Operation, *gradients: Any) -> Any:
    return gradients


tf_internals.declare_read_only("MxrecReadVariables")
tf_internals.declare_read_only("MxrecTicketsWithNorms")
tf_internals.declare_prunable("MxrecTicketsWithNorms")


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
