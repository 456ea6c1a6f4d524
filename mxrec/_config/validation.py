"""The rules that a table's setup must meet. Users reach them as `mxrec.validation`."""

import reprlib
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from mxrec._base import arguments, runtime
from mxrec._comm.launchers import rank_count

MAX_VOCABULARY_SIZE = 1_000_000_000
MULTI_LOOKUP_TIMES = 128
_MAX_PADDING_KEYS = 2**31 - 1


def check_emb_init_params(is_hbm: bool, embedding_size: Any) -> None:
    """Runs when a table is created.

    Raises:
        OSError: After `mxrec.freeze()`.
        ValueError: If a table with a host tier meets `use_dynamic_expansion`, or
            `embedding_size`, a `tf.TensorShape` or a list of sizes, is not 1-D.
    """
    if runtime.current.frozen:
        raise OSError(
            "No table can be created after mxrec.freeze(). Create every table first, or call "
            "mxrec.terminate() to start again."
        )
    if not is_hbm and runtime.current.settings.use_dynamic_expansion:
        raise ValueError(
            "use_dynamic_expansion=True works only in HBM mode. Set host_vocabulary_size=0, or "
            "use mxrec.init(use_dynamic_expansion=False)."
        )
    if _axes_of(embedding_size) != 1:
        raise ValueError(
            f"The embedding size `dim` must be an integer or a 1-D shape, such as [16]. "
            f"Received: dim={embedding_size}"
        )


def _axes_of(shape: Any) -> int | None:
    if shape is None or hasattr(shape, "rank"):
        return getattr(shape, "rank", None)
    return len(shape) if np.ndim(shape) else 1


def check_and_format_emb_padding_keys(
    padding_keys: Any, padding_keys_mask: bool, padding_keys_len: int | None
) -> list[int]:
    """Runs when a table is created. Returns the keys without repeats, in first-seen order.

    Raises:
        TypeError: Unless `padding_keys` is None, an integer, or a list, tuple or array of them.
        ValueError: For a key outside int64, no keys or too many, a mask that disagrees with the
            keys, or keys without a positive `padding_keys_len`.
    """
    keys = [] if padding_keys is None else _padding_key_list(padding_keys)
    if bool(keys) != bool(padding_keys_mask):
        raise ValueError(
            "`padding_keys` and padding_keys_mask=True go together: give both or neither. "
            f"Received: padding_keys={reprlib.repr(padding_keys)}, "
            f"padding_keys_mask={padding_keys_mask!r}"
        )
    if keys and not arguments.is_positive_integer(padding_keys_len):
        raise ValueError(
            "With `padding_keys`, `padding_keys_len` must be a positive integer: the number of "
            f"ids in a batch. Received: padding_keys_len={padding_keys_len!r}"
        )
    return keys


def _padding_key_list(given: Any) -> list[int]:
    keys = np.asarray(given) if keras.ops.is_tensor(given) else given
    if isinstance(keys, np.ndarray):
        keys = np.atleast_1d(keys)
    elif arguments.is_integer(keys):
        keys = [keys]
    # An integer array is known by its type, so a huge one is refused without a pass over it.
    typed = isinstance(keys, np.ndarray) and keys.ndim == 1 and keys.dtype.kind in "iu"
    if not typed and not (
        isinstance(keys, list | tuple | np.ndarray) and all(map(arguments.is_integer, keys))
    ):
        raise TypeError(
            "`padding_keys` must be None, an integer, or a flat list, tuple or array of integers. "
            f"Received: padding_keys={reprlib.repr(given)}"
        )
    if not 1 <= len(keys) <= _MAX_PADDING_KEYS:
        raise ValueError(
            f"`padding_keys` must hold 1 to {_MAX_PADDING_KEYS} keys, or be None. "
            f"Received {len(keys)} keys."
        )
    return list(dict.fromkeys(arguments.integer("padding_keys", key) for key in keys))


def check_emb_lookup_params(
    table_params: Mapping[str, Any], feature_spec: Any, send_count: int | None, is_training: bool
) -> None:
    """Runs on each traced or eager lookup.

    Args:
        table_params: Holds `table_name`, `is_hbm`, `slice_device_vocabulary_size` (None if the
            table has no such size) and `slice_host_vocabulary_size`.
        feature_spec: What is looked up: a `FeatureSpec`, or the ids themselves.
        send_count: The most distinct keys that the lookup may send to one rank.
        is_training: The lookup's mode.

    Raises:
        RuntimeError: If a `FeatureSpec` has not been bound for this mode.
        ValueError: If the host slice is too large or, in static mode, `send_count` is not a
            positive integer or a slice is too small for it.
    """
    name = table_params["table_name"]
    if hasattr(feature_spec, "pipeline_mode"):  # It is a FeatureSpec.
        way_out = f"Pass `batch` to sparse_lookup, or call bind(ids, {bool(is_training)}) first."
        if not feature_spec.initialized:
            raise RuntimeError(
                f"FeatureSpec '{feature_spec.name}' of table '{name}' is not initialized. {way_out}"
            )
        if is_training not in feature_spec.pipeline_mode:
            raise RuntimeError(
                f"FeatureSpec '{feature_spec.name}' of table '{name}' is not bound for "
                f"is_training={is_training}. {way_out}"
            )
    host_slice = table_params["slice_host_vocabulary_size"]
    if host_slice > MAX_VOCABULARY_SIZE:
        raise ValueError(
            f"Table '{name}' has {host_slice} host rows a rank, but at most {MAX_VOCABULARY_SIZE} "
            "are allowed. Lower `host_vocabulary_size`."
        )
    settings = runtime.current.settings
    if settings.use_dynamic:
        return
    if send_count is None or not arguments.is_positive_integer(send_count):
        raise ValueError(
            f"In static mode, table '{name}' needs a positive integer `send_count`. Received: "
            f"send_count={send_count!r}. Give one, or use mxrec.init(use_dynamic=True)."
        )
    if table_params["is_hbm"] or settings.use_dynamic_expansion:
        return
    ranks = rank_count()
    needed = int(send_count) * ranks
    for tier in ("device", "host"):
        size = table_params[f"slice_{tier}_vocabulary_size"]
        if size is not None and size < needed:
            raise ValueError(
                f"Table '{name}' has {size} {tier} rows a rank, but send_count={send_count} on "
                f"{ranks} rank(s) needs {needed} a rank. Raise `{tier}_vocabulary_size` to "
                f"{needed * ranks} ({needed} with is_dp), or lower `send_count`."
            )


def check_emb_multi_lookup_times(lookup_times: int, table_name: str) -> None:
    """Runs on each traced lookup, with the table's number of lookups in that graph.

    Raises:
        RuntimeError: If there are more than `MULTI_LOOKUP_TIMES`.
    """
    if lookup_times > MULTI_LOOKUP_TIMES:
        raise RuntimeError(
            f"Table '{table_name}' is looked up {lookup_times} times in one graph, but at most "
            f"{MULTI_LOOKUP_TIMES} are allowed. Stack the ids and look them up together."
        )


def check_padding_keys_global_params() -> None:
    """Runs on each traced or eager lookup, and in `mxrec.freeze()`.

    Raises:
        RuntimeError: If a table has padding keys with `is_dp` or `is_grad=False`, or if every
            table has padding keys outside static mode.
    """
    tables = [table.config for table in runtime.current.tables]
    for table in tables:
        check_padding_keys_of(table)
    all_padded = tables and all(table.padding.padding_keys for table in tables)
    if all_padded and runtime.current.settings.use_dynamic:
        names = ", ".join(f"'{name}'" for name in sorted(table.name for table in tables))
        raise RuntimeError(
            f"Every table ({names}) has `padding_keys`, which then need static mode. Call "
            "mxrec.init(use_dynamic=False), or use `padding_idx`, which works in any mode."
        )


def check_padding_keys_of(table: Any) -> None:
    """Raises if a TableConfig has padding keys together with `is_dp` or `is_grad=False`."""
    if table.padding.padding_keys and (table.is_dp or not table.is_grad):
        setting = "is_dp=True" if table.is_dp else "is_grad=False"
        raise RuntimeError(
            f"Table '{table.name}' cannot have both `padding_keys` and {setting}. Drop one of "
            "them, or use `padding_idx`."
        )
