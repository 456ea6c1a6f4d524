"""A table's whole state as named arrays: the stored format described in docs/saving.md."""

import warnings
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mxrec._base.arguments import INT64_MAX
from mxrec._config.table_config import TableConfig
from mxrec._table.resource import TableResource
from mxrec._tf import keras_internals, tf_internals
from mxrec._tf.library import ops

FORMAT_VERSION = 3
NO_RATE = float("nan")

# The arrays that every table has, in the order of MxrecTableSaveV2 and MxrecTableRestoreV2.
FIELDS = (
    "keys",
    "values",
    "optimizer_state",
    "last_seen",
    "pending",
    "removed",
    "optimizer",
    "counters",
    "held_entries",
    "held_loss_scales",
    "held_keys",
    "held_shares",
    "held_upstream",
    "held_times",
    "held_latest",
)
# Those that only some tables have. Strings are in no order, and may name keys of other ranks.
STRING_FIELDS = {"string_keys": tf.int64, "string_lengths": tf.int64, "string_bytes": tf.uint8}
_SCORE_FIELDS = {"scores": tf.int64, "score_clock": tf.int64}
_NARROW_FIELDS = {"bfloat16_values": tf.uint16, "float16_values": tf.uint16}
_EXTRAS = STRING_FIELDS | _SCORE_FIELDS | _NARROW_FIELDS
# Those with an entry for each row, unless they are empty.
_ROW_FIELDS = (*FIELDS[:4], "scores", *_NARROW_FIELDS)
# Where "counters" holds the two that differ between the shards of a table.
SHARD_COUNTERS = slice(2, 4)

_PIECE_BYTES = 8 << 20


def _rate_variable(config: TableConfig) -> keras.Variable | None:
    """The learning rate is state only where a callback can set it, and SavedModels need none."""
    if config.optimizer.follows:
        return None
    rate = keras_internals.learning_rate_source(config.optimizer.source)
    return rate if isinstance(rate, keras.Variable) and not tf_internals.is_exporting() else None


def learning_rate(config: TableConfig) -> tf.Tensor:
    rate = _rate_variable(config)
    return tf.cast(NO_RATE if rate is None else tf.convert_to_tensor(rate), tf.float32)


def set_learning_rate(config: TableConfig, saved: float | None) -> None:
    if (rate := _rate_variable(config)) is not None and saved is not None and not np.isnan(saved):
        rate.assign(saved)


def _extras_of(config: TableConfig) -> dict[str, tf.DType]:
    """Those that a table saves."""
    names = [*STRING_FIELDS] * config.keep_strings + [*_SCORE_FIELDS] * config.evicts
    names.append(f"{config.row_dtype}_values")
    return {name: dtype for name, dtype in _EXTRAS.items() if name in names}


def _extras_for(config: TableConfig, saved: Container[str]) -> dict[str, tf.DType]:
    """Of those that were saved, the ones that a table reads."""
    wanted = _extras_of(config) | _SCORE_FIELDS | _NARROW_FIELDS
    return {name: dtype for name, dtype in wanted.items() if name in saved}


def with_extras(state: Mapping[str, tf.Tensor], saved: Container[str]) -> dict[str, tf.Tensor]:
    """A state with the names and types of one that was saved with other options."""
    common = {name: tensor for name, tensor in state.items() if name not in _EXTRAS}
    return common | {name: tf.zeros(0, dtype) for name, dtype in _EXTRAS.items() if name in saved}


def row_fields(piece: Container[str]) -> list[str]:
    return [name for name in _ROW_FIELDS if name in piece]


def piece_at(
    table: TableResource,
    start: Any,
    max_bytes: int,
    *,
    delta: bool = False,
    version: int = 0,
    rows_only: bool = False,
) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
    """A piece of the state, and where the next starts. See ExportRange in table_types.h."""
    extras = _extras_of(table._config)
    if rows_only:
        extras = {name: dtype for name, dtype in extras.items() if name in _NARROW_FIELDS}
    saved = ops.mxrec_table_save_v2(
        *(table.resource_handle, start, max_bytes, version),
        delta=delta,
        rows_only=rows_only,
        extra_names=list(extras),
        extra_types=list(extras.values()),
    )
    return dict(
        zip([*FIELDS, *extras], [*saved[: len(FIELDS)], *saved.extras], strict=True)
    ), saved.next


def pieces(
    table: TableResource, max_bytes: int = _PIECE_BYTES, **options: Any
) -> Iterator[dict[str, tf.Tensor]]:
    """`options` are those of `piece_at`."""
    start = 0
    while True:
        piece, start = piece_at(table, start, max_bytes, **options)
        yield piece
        if not start:
            return


def rule_of(table: TableResource) -> str:
    """The rule whose state the table holds now. Call it eagerly."""
    nothing = piece_at(table, INT64_MAX, 1, rows_only=True)[0]
    return nothing["optimizer"].numpy().tobytes().decode()


def merge(
    table: TableResource, piece: Mapping[str, Any], kind: str, keeps_state: bool = False
) -> None:
    """The last two are those of MxrecTableRestoreV2. Extras of no use to the table are dropped."""
    extras = {
        name: tf.convert_to_tensor(piece[name], dtype)
        for name, dtype in _extras_for(table._config, piece).items()
    }
    ops.mxrec_table_restore_v2(
        *(table.resource_handle, *(piece[name] for name in FIELDS), list(extras.values())),
        kind=kind,
        keeps_state=keeps_state,
        extra_names=list(extras),
    )


def is_piece(arrays: Mapping[str, Any]) -> bool:
    groups = [set(FIELDS), *(set(g) for g in (STRING_FIELDS, _SCORE_FIELDS) if g.keys() & arrays)]
    return arrays.keys() - _NARROW_FIELDS.keys() == set().union(*groups)


def unheld(config: TableConfig, piece: Mapping[str, Any]) -> set[str]:
    """What a table cannot hold of a saved piece, in words."""
    lost = {"strings"} if "string_keys" in piece and not config.keep_strings else set()
    if "score_clock" in piece and not has_scores_for(config, piece):
        lost.add("scores")
    if config.row_dtype != "float32" and f"{config.row_dtype}_values" not in piece:
        lost.add("exact values")
    return lost


def has_scores_for(config: TableConfig, piece: Mapping[str, Any]) -> bool:
    policy = ("error", "lru", "lfu").index(config.when_full)
    return "score_clock" in piece and piece["score_clock"][0] == policy


def without_gradients(piece: Mapping[str, Any]) -> dict[str, Any]:
    return {name: array[:0] if name.startswith("held_") else array for name, array in piece.items()}


def values_of(piece: Mapping[str, Any]) -> np.ndarray:
    """In the type that the table stores."""
    for name in _NARROW_FIELDS.keys() & piece.keys():
        dtype = tf.as_dtype(name.removesuffix("_values"))
        return np.asarray(piece[name]).view(dtype.as_numpy_dtype)
    return np.asarray(piece["values"])


def departures(delta: Mapping[str, Any]) -> np.ndarray:
    """The keys that have no row after it. One that lost its row and came again is pending."""
    return np.concatenate([delta["removed"], np.asarray(delta["pending"])[:, 0]])


def rows_alone(piece: Mapping[str, Any], is_delta: bool) -> dict[str, Any]:
    """Without gradients and pending keys."""
    removed = departures(piece) if is_delta else piece["removed"]
    return {**without_gradients(piece), "pending": piece["pending"][:0], "removed": removed}


def set_shard_counters(table: TableResource, last: Mapping[str, Any], counted: np.ndarray) -> None:
    """`last` is the piece that was merged last."""
    counters = last["counters"].copy()
    counters[SHARD_COUNTERS] = counted
    nothing = {name: last[name][:0] for name in last.keys() - {"optimizer", "score_clock"}}
    merge(table, {**last, **nothing, "counters": counters}, "delta")


def header(config: TableConfig) -> dict[str, tf.Tensor]:
    """What is stored beside the arrays."""
    version = tf.constant(FORMAT_VERSION, tf.int64)
    return {"format_version": version, "learning_rate": learning_rate(config)}


def save(table: TableResource) -> dict[str, tf.Tensor]:
    if not table._config.is_save:
        return {}
    return header(table._config) | piece_at(table, 0, INT64_MAX)[0]


def restore(
    table: TableResource,
    saved: Mapping[str, Any],
    select: Callable[[Mapping[str, Any]], Mapping[str, Any]],
    keeps_state: bool,
) -> Any:
    """`select` keeps the part of the state that belongs in this table. Returns the saved rate."""
    if tf.executing_eagerly():
        saved = _checked(table._config, saved)
    merge(table, select(saved), "whole", keeps_state)
    return saved["learning_rate"]


def check_dim(config: TableConfig, shape: tuple[int, ...]) -> None:
    """`shape` is that of one saved row."""
    if shape != (config.dim,):
        raise ValueError(
            f"Table '{config.name}' has dim={config.dim}, but the saved rows have shape {shape}. "
            "Create the layer with the saved dim."
        )


def has_optimizer(config: TableConfig, rule: str) -> bool:
    """Whether state saved under `rule` is of use to the table. Warns if not."""
    if config.optimizer.follows:
        return True
    if rule != config.optimizer.rule:
        warnings.warn(
            f"Table '{config.name}' uses {config.optimizer.rule}, but was saved with {rule}. Its "
            "rows are restored, and its optimizer starts afresh.",
            stacklevel=2,
        )
    return rule == config.optimizer.rule


def _checked(config: TableConfig, store: Mapping[str, Any]) -> dict[str, Any]:
    def read(name: str) -> Any:
        try:
            return store[name]
        except KeyError:
            raise ValueError(
                f"The saved weights hold no '{name}' for table '{config.name}'. They come from "
                "another model, or from a layer with is_save=False; use the same setting here."
            ) from None

    version = int(read("format_version"))
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"Table '{config.name}' was saved in format version {version}, but this mxrec reads "
            f"versions 1 to {FORMAT_VERSION}. Upgrade mxrec."
        )
    extras = _extras_for(config, set(store.keys()))
    saved = {name: read(name) for name in (*FIELDS, *extras, "learning_rate")}
    check_dim(config, tuple(saved["values"].shape[1:]))
    if not has_optimizer(config, np.asarray(saved["optimizer"]).tobytes().decode(errors="replace")):
        saved["learning_rate"] = NO_RATE
    return saved
