"""`sparse_lookup`."""

import contextlib
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mxrec._bags.ids import as_tensor
from mxrec._base import arguments, runtime
from mxrec._config.table_config import Thresholds
from mxrec._keras.layers.embedding import SparseEmbedding
from mxrec._recsdk import recsdk_arguments
from mxrec._recsdk.feature_spec import FeatureSpec
from mxrec._table.table import core_of
from mxrec._tf import keras_internals, tf_internals
from mxrec._tf.autograph import do_not_convert


@do_not_convert
def sparse_lookup(
    hashtable: SparseEmbedding,
    ids: Any,
    send_count: int | None = None,
    is_train: bool | None = None,
    name: str | None = None,
    modify_graph: bool | None = False,
    batch: Any = None,
    access_and_evict_config: Mapping[str, int | None] | None = None,
    is_grad: bool = True,
    serving_default_value: Any = None,
    **recsdk_keywords: Any,
) -> Any:
    """Calls the layer, with the arguments of Ascend RecSDK's function of this name.

    >>> table = mxrec.create_table(tf.int64, 1, "items", "ones")
    >>> mxrec.sparse_lookup(table, [7], is_train=False, serving_default_value=2).numpy().tolist()
    [[2.0]]

    Args:
        hashtable: The layer.
        ids: The ids, or a `FeatureSpec`.
        send_count: Replaces the layer's.
        is_train: The layer's `training`. None follows that of the Keras layer that makes the call,
            or else whether a tape records it.
        name: A name scope for the lookup's ops.
        modify_graph: Has no effect: ids and specs are both looked up where they stand.
        batch: Where each `FeatureSpec` finds its ids or timestamps. It is then bound to them.
        access_and_evict_config: Any of `access_threshold`, `eviction_threshold` and
            `faae_coefficient`, which the table takes on as it would those of a `FeatureSpec`.
        is_grad: If False, this lookup gives the table no gradient.
        serving_default_value: Replaces the layer's `default_value`.
        **recsdk_keywords: `dim`, `multi_lookup`, `lookup_ids` and `feature_spec_name_ids_dict` have
            no effect, as in RecSDK.

    Returns:
        What the layer returns: without a combiner, the ids' shape plus `[dim]`.
    """
    recsdk_arguments.check(sparse_lookup, {"modify_graph": modify_graph, **recsdk_keywords})
    if not isinstance(hashtable, SparseEmbedding):
        raise TypeError(
            f"`hashtable` must come from create_table or SparseEmbedding. Received: {hashtable!r}"
        )
    is_grad = arguments.boolean("is_grad", is_grad)
    if isinstance(batch, bool):
        raise TypeError(f"`batch` must be the batch of features. Received: batch={batch}")
    trains = _trains(is_train, ids, batch)
    wanted = {"`access_and_evict_config`": recsdk_arguments.thresholds_in(access_and_evict_config)}
    if isinstance(ids, FeatureSpec):
        wanted[f"FeatureSpec '{ids.name}'"] = ids._thresholds
        ids = _ids_of(ids, hashtable, batch, send_count, trains)
    if trains and _timestamp_spec(hashtable) is None:
        _refuse_seconds(wanted, hashtable)
    _take_on(wanted, hashtable, ids, send_count, trains)
    with tf.name_scope(name) if name else contextlib.nullcontext():
        timestamps = _timestamps(hashtable, ids, batch) if trains else None
        return hashtable(
            ids,
            timestamps=timestamps,
            training=is_train,
            _send_count=send_count,
            _is_grad=is_grad,
            _default_value=_as_row(serving_default_value),
        )


def _trains(is_train: Any, ids: Any, batch: Any) -> bool:
    """Returns whether the lookup is for training.

    A functional model is built once for both modes, so its lookups count as training.
    """
    given = keras_internals.training_of_call() if is_train is None else is_train
    if given is not None:
        return bool(given)
    bound = [*ids._tensors.values()] if isinstance(ids, FeatureSpec) else ids
    is_symbolic = any(isinstance(x, keras.KerasTensor) for x in tf.nest.flatten([bound, batch]))
    return is_symbolic or tf_internals.is_any_tape_recording()


def _take_on(
    wanted: dict[str, Thresholds], layer: SparseEmbedding, ids: Any, send_count: Any, training: bool
) -> None:
    """Adds each source's thresholds to the table's. A lookup that is invalid changes nothing."""
    config = core_of(layer.table).config
    thresholds = config.admission
    for source, theirs in wanted.items():
        thresholds = recsdk_arguments.joined_thresholds(thresholds, theirs, source, layer.name)
    if thresholds != config.admission:
        config.check_lookup(layer._as_ids(ids), send_count, training)
        core_of(layer.table).set_admission(thresholds)


def _ids_of(
    spec: FeatureSpec, layer: SparseEmbedding, batch: Any, send_count: Any, training: bool
) -> Any:
    if spec.table_name not in (None, layer.name):
        raise ValueError(
            f"FeatureSpec '{spec.name}' has table_name='{spec.table_name}', but is looked up in "
            f"table '{layer.name}'. Use that table, or change `table_name`."
        )
    if spec.is_timestamp:
        raise ValueError(f"FeatureSpec '{spec.name}' holds timestamps. Look up a spec of ids.")
    _bind(spec, batch, training)
    core_of(layer.table).config.check_lookup(spec, send_count, training)
    return spec._tensors[training]


def _timestamp_spec(layer: SparseEmbedding) -> Any:
    specs = runtime.current.timestamp_specs
    return specs.get(layer.name, specs.get(None))


def _timestamps(layer: SparseEmbedding, ids: Any, batch: Any) -> Any:
    spec = _timestamp_spec(layer)
    if spec is None or core_of(layer.table).config.admission.eviction_threshold is None:
        return None
    _bind(spec, batch, True)
    if True not in spec.pipeline_mode:
        raise RuntimeError(
            f"FeatureSpec '{spec.name}', which holds the timestamps of table '{layer.name}', is "
            "not bound. Pass `batch` to sparse_lookup, or call bind(timestamps, True) first."
        )
    return _for_each_sample(as_tensor(spec._tensors[True], tf.int64), layer._as_ids(ids))


def _for_each_sample(timestamps: Any, ids: Any) -> Any:
    """Repeats a single timestamp for every sample, since RecSDK gives one for the whole batch."""
    if not isinstance(timestamps, tf.Tensor) or isinstance(ids, keras.KerasTensor):
        return timestamps
    if timestamps.shape.num_elements() not in (1, None):
        return timestamps
    samples = [ids.nrows()] if isinstance(ids, tf.RaggedTensor) else tf.shape(ids)[:1]
    copies = tf.where(tf.size(timestamps) == 1, tf.reduce_prod(samples), 1)
    return tf.tile(tf.reshape(timestamps, [-1]), [copies])


def _refuse_seconds(wanted: dict[str, Thresholds], layer: SparseEmbedding) -> None:
    for source, thresholds in wanted.items():
        if (threshold := thresholds.eviction_threshold) is not None:
            raise ValueError(
                f"{source} has eviction_threshold={threshold}, which is in seconds, but table "
                f"'{layer.name}' is given no timestamps. Make a FeatureSpec with "
                "is_timestamp=True, and pass `batch`. To count steps, give the threshold to "
                "create_table instead."
            )


def _as_row(value: Any) -> Any:
    """Unwraps a default value that is a matrix of one row, which RecSDK accepts and broadcasts."""
    shape = value.shape if hasattr(value, "shape") else np.shape(value)
    return value[0] if shape[:1] == (1,) and len(shape) == 2 else value


def _bind(spec: FeatureSpec, batch: Any, training: bool) -> None:
    if batch is None:
        return
    try:
        spec.bind(batch[spec.index_key], training)
    except (KeyError, IndexError):
        raise KeyError(
            f"`batch` has no entry {spec.index_key!r} for FeatureSpec '{spec.name}'. Add it, or "
            "change `index_key`."
        ) from None
