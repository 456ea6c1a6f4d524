"""The op that looks any number of features up in their tables, and its gradient."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from mxrec._table.feature import Feature
from mxrec._tf import custom_gradients, tapes, tf_internals
from mxrec._tf.gradients import is_wanted
from mxrec._tf.in_turn import in_turn
from mxrec._tf.library import ops


@dataclasses.dataclass(frozen=True)
class _Packed:
    """The features of one lookup, as the op and its gradient take them. See cc/ops/features.h."""

    # The inputs. The last three have entries only for the features that need them.
    tables: list[tf.Tensor]
    keys: list[tf.Tensor]
    offsets: list[tf.Tensor]
    weights: list[tf.Tensor]
    times: list[tf.Tensor]
    # The attributes.
    layouts: list[Any]
    modes: list[Any]
    weighted: list[bool]
    timed: list[bool]
    anchored: list[bool]
    joined: bool

    @classmethod
    def of_features(cls, features: Sequence[Feature], keys: list[Any], joined: bool) -> "_Packed":
        bags = [feature.bags for feature in features]
        return cls(
            tables=[feature.table.handle for feature in features],
            keys=keys,
            offsets=[tf.cast(b.offsets, tf.int64) for b in bags if b.offsets is not None],
            weights=[tf.cast(b.weights, tf.float32) for b in bags if b.weights is not None],
            times=[tensor for feature in features for tensor in feature.times or ()],
            layouts=[b.layout for b in bags],
            modes=[feature.combiner or "sum" for feature in features],
            weighted=[b.weights is not None for b in bags],
            timed=[feature.times is not None for feature in features],
            anchored=[feature.anchor is not None for feature in features],
            joined=joined,
        )

    @classmethod
    def of_op(cls, op: tf.Operation, inputs: dict[str, Any]) -> "_Packed":
        names = (field.name for field in dataclasses.fields(cls))
        return cls(*(inputs[name] if name in inputs else op.get_attr(name) for name in names))


def _with_strings(feature: Feature, anchor: tf.Tensor) -> tf.Tensor:
    """Adds an op whose gradient gives the table the string ids that it keeps."""
    table, ids = feature.table, feature.bags.ids
    if not (table.config.storage.keep_strings and ids.dtype == tf.string):
        return anchor
    with tf.device("CPU"):
        noted = ops.mxrec_note_strings(anchor, table.handle, ids)
    return tapes.read_through(noted, anchor)


def _shared_arguments(features: Sequence[Feature], training: Any) -> dict[str, Any]:
    """Returns the arguments that MxrecTableFetch and MxrecTableLookup both take."""
    rows = [feature.default_row() for feature in features]
    return {
        "defaults": tf.concat(rows, 0) if any(map(tf.is_tensor, rows)) else np.concatenate(rows),
        "pooled": [feature.combiner is not None for feature in features],
        "send_counts": [feature.send_count for feature in features],
        "training": bool(training),
    }


def _fetch(features: Sequence[Feature], keys: list[Any], training: Any, keeps: bool) -> Any:
    """Gets sharded tables' rows from their owners. Returns the replies and each key's place."""
    anchored = [feature.anchor is not None for feature in features]
    return in_turn(
        ops.mxrec_table_fetch,
        [feature.table.handle for feature in features],
        keys,
        anchored=anchored,
        narrow=[bool(training) and feature.table.config.sends_16_bits for feature in features],
        keep_routes=[each and keeps for each in anchored],
        **_shared_arguments(features, training),
    )


def run(features: Sequence[Feature], keys: list[Any], training: Any, joined: bool) -> list[Any]:
    """Returns each feature's rows or bags, or one tensor of all if they are `joined`."""
    tf_internals.refuse_xla()
    custom_gradients.note_table()
    packed = _Packed.of_features(features, keys, joined)
    anchored = [feature for feature in features if feature.anchor is not None]
    anchors = list(map(_with_strings, anchored, tapes.read_all([f.anchor for f in anchored])))
    if training is None:
        training = tapes.is_recorded(anchors)
    keep_rows, remote = tf_internals.may_take_gradient(), [f.table.shards > 1 for f in features]
    replies, places = np.zeros(0, np.uint8), []
    if any(remote):
        sharded = (list(itertools.compress(each, remote)) for each in (features, keys))
        replies, places = _fetch(next(sharded), next(sharded), training, keep_rows)
    needs_values = map(tf_internals.may_take_gradient, packed.weights)
    result = ops.mxrec_table_lookup(
        **vars(packed),
        **_shared_arguments(features, training),
        anchors=anchors,
        places=places,
        replies=replies,
        remote=remote,
        outputs_count=1 if joined else len(features),
        dims=[feature.table.config.dim for feature in features],
        training_if_recorded=training is None,
        keep_rows=keep_rows,
        keep_values=[is_weighted and next(needs_values) for is_weighted in packed.weighted],
    )
    if len(result.out) == 1 or not (anchors and keep_rows):
        return result.out
    # TensorFlow passes zeros as the gradient of an output that the loss ignores, and a table would
    # take those for a step. This op's gradient says which outputs were used.
    with tf.device("CPU"):
        return [
            ops.mxrec_note_use(out, result.uses, feature=i, features=len(features))
            for i, out in enumerate(result.out)
        ]


@tf.RegisterGradient("MxrecTableLookup")
def _gradient(op: tf.Operation, *gradients: Any) -> list[Any]:
    by_name = functools.partial(tf_internals.by_name, op)
    inputs, places = by_name("input", op.inputs), by_name("input", itertools.count())
    outputs, upstreams = by_name("output", op.outputs), by_name("output", gradients)
    packed, upstream = _Packed.of_op(op, inputs), [*map(tf.convert_to_tensor, upstreams["out"])]
    result: list[Any] = [None] * len(op.inputs)

    anchors = zip(places["anchors"], inputs["anchors"], strict=True)
    wanted = [is_wanted(op, i) and not tapes.is_discarded(anchor) for i, anchor in anchors]
    if any(wanted):
        _refuse_unseen_tape(op)
        used = upstreams["uses"] if len(upstream) > 1 else np.ones(len(packed.keys), np.float32)
        if not all(wanted):
            kept = np.zeros(len(packed.keys), np.float32)
            kept[np.flatnonzero(packed.anchored)] = wanted
            used = used * kept
        tickets = ops.mxrec_table_park(
            **vars(packed),
            **{name: outputs[name] for name in ("rows", "winners", "epochs")},
            upstream=upstream,
            used=used,
            anchors_count=len(wanted),
        )
        for i, ticket in itertools.compress(zip(places["anchors"], tickets, strict=True), wanted):
            result[i] = ticket

    ends, offsets = np.cumsum([0, *op.get_attr("dims")]), iter(packed.offsets)
    weighted = zip(places["weights"], packed.weights, outputs["gathered"], strict=True)
    for i, layout in enumerate(map(tf.compat.as_str, packed.layouts)):
        own_offsets = next(offsets) if layout == "splits" else np.zeros(0, np.int64)
        if not packed.weighted[i]:
            continue
        place, weights, gathered = next(weighted)
        if op.get_attr("keep_values")[i] and is_wanted(op, place):
            is_joined = len(upstream) < len(packed.keys)
            own = upstream[0][..., ends[i] : ends[i + 1]] if is_joined else upstream[i]
            with tf.device("CPU"):
                result[place] = ops.mxrec_bag_weights_gradient(
                    *(own, outputs["rows"][i], own_offsets, weights, gathered),
                    layout=layout,
                    mode=packed.modes[i],
                    weighted=True,
                )
    return result


def _refuse_unseen_tape(op: tf.Operation) -> None:
    """Raises for the gradient of a sharded lookup that could not know that it was training.

    Rows are fetched from their owners before the kernel can tell that a tape is recording.
    """
    if any(op.get_attr("remote")) and op.get_attr("training_if_recorded"):
        raise ValueError(
            "A gradient is taken of a sharded lookup that was traced apart from its tape, so keys "
            "without a row have read default_value, not their initial values. Call the layer "
            "with training=True."
        )
