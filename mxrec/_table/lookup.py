"""Looks any number of features up in their tables, with one op."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from mxrec._bags.ids import as_keys
from mxrec._export import frozen as serving
from mxrec._export import stock_ops
from mxrec._table import exchanges
from mxrec._table.feature import Feature, default_rows
from mxrec._table.resource import TableResource
from mxrec._tf import custom_gradients, tapes, tf_internals
from mxrec._tf.library import ops


def look_up(
    features: Sequence[Feature], training: bool | None = False, join: bool = False
) -> list[Any]:
    """Each feature's output or, with `join`, one that holds them all side by side.

    `training=None` stands for whether the lookup's gradient is taken.
    """
    keys = [as_keys(feature.bags.ids) for feature in features]
    if stock_ops.are_required():
        outputs = [
            serving.replacement_of(f.table).look_up(f, own)
            for f, own in zip(features, keys, strict=True)
        ]
    else:
        joined = join and all(feature.bags.reshape is None for feature in features)
        outputs = _run(features, keys, training, joined)
    outputs = [
        feature.bags.restructure(tf.cast(output, features[0].dtype if join else feature.dtype))
        for feature, output in zip(features, outputs, strict=False)
    ]
    return [tf.concat(outputs, -1)] if join and len(outputs) > 1 else outputs


def contains(table: TableResource, keys: tf.Tensor) -> tf.Tensor:
    if stock_ops.are_required():
        return serving.replacement_of(table).contains(keys)
    return exchanges.ask_owners("contains", table, keys, ops.mxrec_table_contains)


def _with_strings(feature: Feature, anchor: tf.Tensor) -> tf.Tensor:
    """Strings that are to be kept join the anchor's gradient on its way back."""
    table, ids = feature.table, feature.bags.ids
    if not (table._config.keep_strings and ids.dtype == tf.string):
        return anchor
    with tf.device("CPU"):
        noted = ops.mxrec_note_strings(anchor, table.resource_handle, ids)
    return tapes.read_through(noted, anchor)


def _run(
    features: Sequence[Feature], keys: list[tf.Tensor], training: bool | None, joined: bool
) -> list[tf.Tensor]:
    tf_internals.refuse_xla()
    custom_gradients.note_table()
    bags = [feature.bags for feature in features]
    weights = [None if b.weights is None else tf.cast(b.weights, tf.float32) for b in bags]
    anchored = [feature for feature in features if feature.anchor is not None]
    anchors = list(map(_with_strings, anchored, tapes.read_all([f.anchor for f in anchored])))
    if training is None:
        training = tapes.is_recorded(anchors)
    remote = [i for i, feature in enumerate(features) if feature.table._shards > 1]
    places: list[tf.Tensor] = []
    replies = np.zeros(0, np.uint8)
    keep_rows = tf_internals.may_take_gradient()
    if remote:
        sharded = [features[i] for i in remote]
        own_keys = [keys[i] for i in remote]
        replies, places = exchanges.fetch(sharded, own_keys, bool(training), keep_rows)
    result = ops.mxrec_table_lookup(
        tables=[feature.table.resource_handle for feature in features],
        keys=keys,
        offsets=[tf.cast(b.offsets, tf.int64) for b in bags if b.offsets is not None],
        weights=[tensor for tensor in weights if tensor is not None],
        times=[tensor for feature in features for tensor in feature.times or ()],
        anchors=anchors,
        defaults=default_rows(features),
        places=places,
        replies=replies,
        outputs_count=1 if joined else len(features),
        layouts=[b.layout for b in bags],
        modes=[feature.combiner or "sum" for feature in features],
        weighted=[tensor is not None for tensor in weights],
        timed=[feature.times is not None for feature in features],
        anchored=[feature.anchor is not None for feature in features],
        joined=joined,
        dims=[feature.table._config.dim for feature in features],
        pooled=[feature.combiner is not None for feature in features],
        remote=[feature.table._shards > 1 for feature in features],
        send_counts=[feature.send_count for feature in features],
        training=bool(training),
        training_if_recorded=training is None,
        keep_rows=keep_rows,
        keep_values=[w is not None and tf_internals.may_take_gradient(w) for w in weights],
    )
    if len(result.out) == 1 or not (anchors and keep_rows):
        return result.out
    # TensorFlow gives an op zeros for an output that the loss ignores, and a table would take those
    # for a step.
    with tf.device("CPU"):
        return [
            ops.mxrec_note_use(out, result.uses, feature=i, features=len(features))
            for i, out in enumerate(result.out)
        ]
