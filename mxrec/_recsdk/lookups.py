"""`sparse_lookup`."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec

import keras
import numpy as np
import tensorflow as tf

from mxrec._bags.ids import as_tensor
from mxrec._base import runtime, stack
from mxrec._config import recsdk_arguments
from mxrec._config.feature_spec import FeatureSpec
from mxrec._config.thresholds import Thresholds
from mxrec._layers.embedding import SparseEmbedding
from mxrec._tf.autograph import do_not_convert

P = ParamSpec("P")
_THRESHOLDS = "access_threshold", "eviction_threshold", "faae_coefficient"
# What RecSDK takes after `name`, where this function's released order differs.
_AFTER_NAME = "modify_graph", "batch", "access_and_evict_config", "is_grad", "serving_default_value"


def _check_seventh(is_grad: Any, is_train: Any) -> None:
    """Read as `is_grad`, the `batch` of a call in RecSDK's order could train nothing."""
    if isinstance(is_grad, Mapping) or (is_grad is None and (is_train or is_train is None)):
        raise TypeError(
            f"`is_grad` must be True or False. Received: is_grad={is_grad!r}. It is the seventh "
            "argument here, where RecSDK has `batch`, so pass all after `name` as keywords."
        )


def _in_either_order(function: Callable[P, Any]) -> Callable[P, Any]:
    """No batch is True or False, and only RecSDK's order has a ninth place."""

    @functools.wraps(function)
    def call(*given: Any, **keywords: Any) -> Any:
        rest = given[5:]
        if len(rest) > 3 or (rest and isinstance(rest[0], bool | np.bool_)):
            keywords = recsdk_arguments.as_keywords("sparse_lookup", _AFTER_NAME, rest, keywords)
            given = given[:5]
        elif len(rest) > 1:
            _check_seventh(rest[1], is_train=given[3])
        return function(*given, **keywords)

    return call


@do_not_convert
@_in_either_order
def sparse_lookup(
    hashtable: SparseEmbedding,
    ids: Any,
    send_count: int | None = None,
    is_train: bool = True,
    name: str | None = None,
    batch: Any = None,
    is_grad: bool = True,
    serving_default_value: Any = None,
    *,
    modify_graph: bool | None = False,
    access_and_evict_config: Mapping[str, int | None] | None = None,
    **recsdk_keywords: Any,
) -> Any:
    """Calls the layer, with the arguments of Ascend RecSDK's function of this name.

    RecSDK has `modify_graph` in the sixth place. A call with True or False there is read in its
    order: `modify_graph`, `batch`, `access_and_evict_config`, `is_grad`, `serving_default_value`.

    >>> table = mxrec.create_table(tf.int64, 1, "items", "ones")
    >>> mxrec.sparse_lookup(table, [7], is_train=False, serving_default_value=2).numpy().tolist()
    [[2.0]]

    Args:
        hashtable: The layer.
        ids: The ids, or a `FeatureSpec`.
        send_count: Replaces the layer's.
        is_train: The layer's `training`.
        name: A name scope for the lookup's ops.
        batch: Where each `FeatureSpec` finds its ids or timestamps. It is then bound to them.
        is_grad: If False, this lookup gives the table no gradient.
        serving_default_value: Replaces the layer's `default_value`.
        modify_graph: Has no effect: ids and specs are both looked up where they stand.
        access_and_evict_config: Any of `access_threshold`, `eviction_threshold` and
            `faae_coefficient`, which the table takes on as it would those of a `FeatureSpec`.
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
    configured = _thresholds_in(access_and_evict_config)
    wanted = {"`access_and_evict_config`": configured}
    if isinstance(ids, FeatureSpec):
        wanted[f"FeatureSpec '{ids.name}'"] = ids._thresholds
        ids = _ids_of(ids, hashtable, batch, send_count, bool(is_train))
    _take_on(wanted, hashtable, ids, send_count, bool(is_train))
    with tf.name_scope(name) if name else contextlib.nullcontext():
        timestamps = _timestamps(hashtable, ids, batch) if is_train else None
        if is_train and timestamps is None and configured.eviction_threshold is not None:
            _warn_of_counting_steps(hashtable.name, configured.eviction_threshold)
        return hashtable(
            ids,
            timestamps=timestamps,
            training=is_train,
            _send_count=send_count,
            _is_grad=is_grad,
            _default_value=_as_row(serving_default_value),
        )


def _thresholds_in(config: Any) -> Thresholds:
    config = {} if config is None else config
    if not isinstance(config, Mapping) or not set(config) <= set(_THRESHOLDS):
        error = ValueError if isinstance(config, Mapping) else TypeError
        raise error(
            f"`access_and_evict_config` must be None, or a dict with any of {_THRESHOLDS}. "
            f"Received: access_and_evict_config={config!r}"
        )
    return Thresholds.of_recsdk(*map(config.get, _THRESHOLDS))


def _take_on(
    wanted: dict[str, Thresholds], layer: SparseEmbedding, ids: Any, send_count: Any, training: bool
) -> None:
    """Gives the table the thresholds of each source, unless the lookup is to be refused."""
    config = layer.table._config
    thresholds = config.thresholds
    for source, theirs in wanted.items():
        thresholds = thresholds.joined(theirs, source, layer.name)
    if thresholds != config.thresholds:
        config.check_lookup(layer._as_ids(ids), send_count, training)
        layer.table._set_thresholds(thresholds)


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
    layer.table._config.check_lookup(spec, send_count, training)
    return spec._tensors[training]


def _timestamps(layer: SparseEmbedding, ids: Any, batch: Any) -> Any:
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
    return _for_each_sample(as_tensor(spec._tensors[True], tf.int64), layer._as_ids(ids))


def _for_each_sample(timestamps: Any, ids: Any) -> Any:
    """A batch of RecSDK's has one timestamp in all."""
    if not isinstance(timestamps, tf.Tensor) or isinstance(ids, keras.KerasTensor):
        return timestamps
    if timestamps.shape.num_elements() not in (1, None):
        return timestamps
    samples = [ids.nrows()] if isinstance(ids, tf.RaggedTensor) else tf.shape(ids)[:1]
    copies = tf.where(tf.size(timestamps) == 1, tf.reduce_prod(samples), 1)
    return tf.tile(tf.reshape(timestamps, [-1]), [copies])


def _warn_of_counting_steps(table_name: str, threshold: int) -> None:
    stack.warn_user(
        f"Table '{table_name}' is given no timestamps, so eviction_threshold={threshold} counts "
        "steps, where RecSDK counts seconds. Make a FeatureSpec with is_timestamp=True, and pass "
        "`batch`. To count steps, give the threshold to create_table instead."
    )


def _as_row(value: Any) -> Any:
    """RecSDK broadcasts it over a matrix of rows, so it may be a matrix of one."""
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
