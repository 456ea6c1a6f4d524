"""The two calls that code written for Ascend RecSDK makes, as thin functions over the layer."""

import contextlib
from typing import Any

import tensorflow as tf

from mxrec._bags.ids import check_key_dtype
from mxrec._base import runtime
from mxrec._config.feature_spec import FeatureSpec
from mxrec._layers.embedding import SparseEmbedding


def create_table(
    key_dtype: Any,
    dim: Any,
    name: str,
    emb_initializer: Any,
    device_vocabulary_size: int | None = None,
    host_vocabulary_size: int = 0,
    ssd_vocabulary_size: int = 0,
    ssd_data_path: Any = None,
    is_save: bool = True,
    is_dp: bool = False,
    **layer_arguments: Any,
) -> SparseEmbedding:
    """Returns a `SparseEmbedding`. As in RecSDK, -1 means "no key": it is the default padding_idx.

    `key_dtype` must be an integer type or string; keys are stored as int64 in every case.
    """
    check_key_dtype(key_dtype, name)
    layer = SparseEmbedding(
        dim,
        name=name,
        embeddings_initializer=emb_initializer,
        device_vocabulary_size=device_vocabulary_size,
        host_vocabulary_size=host_vocabulary_size,
        ssd_vocabulary_size=ssd_vocabulary_size,
        ssd_data_path=ssd_data_path,
        is_save=is_save,
        is_dp=is_dp,
        **{"padding_idx": -1, **layer_arguments},
    )
    if layer._integer_padding == -1 and "padding_idx" not in layer_arguments:
        layer._integer_padding = None  # Nobody asked to pad strings with it.
    return layer


@tf.autograph.experimental.do_not_convert
def sparse_lookup(
    hashtable: SparseEmbedding,
    ids: Any,
    send_count: int | None = None,
    is_train: bool = True,
    name: str | None = None,
    batch: Any = None,
    is_grad: bool = True,
    serving_default_value: Any = None,
) -> Any:
    """Calls the layer, with some of its settings changed for this one lookup.

    Args:
        hashtable: The layer.
        ids: The ids, or a `FeatureSpec`.
        send_count: Replaces the layer's.
        is_train: The layer's `training`.
        name: A name scope for the lookup's ops.
        batch: With a `FeatureSpec`, where to find its ids; the spec is then bound to them.
        is_grad: If False, this lookup gives the table no gradient.
        serving_default_value: Replaces the layer's `default_value`.
    """
    if not isinstance(hashtable, SparseEmbedding):
        raise TypeError(
            f"`hashtable` must come from create_table or SparseEmbedding. Received: {hashtable!r}"
        )
    if isinstance(ids, FeatureSpec):
        ids = _ids_of(ids, hashtable, batch, send_count, bool(is_train))
    with tf.name_scope(name) if name else contextlib.nullcontext():
        return hashtable(
            ids,
            timestamps=_timestamps(hashtable, batch) if is_train else None,
            training=is_train,
            _send_count=send_count,
            _is_grad=is_grad,
            _default_value=serving_default_value,
        )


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
    config = layer.table._config
    config.check_lookup(spec, send_count, training)
    layer.table._set_thresholds(config.thresholds.joined(spec._thresholds, spec.name, layer.name))
    return spec._tensors[training]


def _timestamps(layer: SparseEmbedding, batch: Any) -> Any:
    specs = runtime.current.timestamp_specs
    spec = specs.get(layer.name, specs.get(None))
    if spec is None or layer.table._config.thresholds.eviction_threshold is None:
        return None
    _bind(spec, batch, True)
    if True not in spec.pipeline_mode:
        raise RuntimeError(
            f"FeatureSpec '{spec.name}', which holds the timestamps of table '{layer.name}', is "
            "not bound. Pass `batch` to sparse_lookup, or call bind(timestamps, True) first."
        )
    return spec._tensors[True]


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
