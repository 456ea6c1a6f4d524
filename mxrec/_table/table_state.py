"""Reads and writes a table's state as the named arrays of mxrec/_checkpoint/arrays.py."""

import warnings
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mxrec._base import progress
from mxrec._base.arguments import INT64_MAX
from mxrec._checkpoint.arrays import (
    EXTRAS,
    FIELDS,
    HALF_FIELDS,
    SCORE_FIELDS,
    SHARD_COUNTERS,
    STRING_FIELDS,
    without_gradients,
)
from mxrec._config.table_config import TableConfig
from mxrec._table.resource import TableResource
from mxrec._tf import keras_internals, tf_internals
from mxrec._tf.library import ops

FORMAT_VERSION = 3
NO_RATE = float("nan")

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


def _extras_of(config: TableConfig) -> dict[str, str]:
    """Those that a table saves."""
    names = [*STRING_FIELDS] * config.storage.keep_strings
    names += [*SCORE_FIELDS] * bool(config.storage.scoring)
    names.append(f"{config.storage.row_dtype}_values")
    return {name: dtype for name, dtype in EXTRAS.items() if name in names}


def _extras_for(config: TableConfig, saved: Container[str]) -> dict[str, str]:
    """Of those that were saved, the ones that a table reads."""
    wanted = _extras_of(config) | SCORE_FIELDS | HALF_FIELDS
    return {name: dtype for name, dtype in wanted.items() if name in saved}


def with_extras(state: Mapping[str, tf.Tensor], saved: Container[str]) -> dict[str, tf.Tensor]:
    """A state with the names and types of one that was saved with other options."""
    common = {name: tensor for name, tensor in state.items() if name not in EXTRAS}
    return common | {name: tf.zeros(0, dtype) for name, dtype in EXTRAS.items() if name in saved}


def piece_at(
    table: TableResource,
    start: Any,
    max_bytes: int,
    *,
    version: int = 0,
    rows_only: bool = False,
    strings: bool = False,
) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
    """A piece of the state, and where the next starts. See ExportRange in table_types.h.

    With `rows_only`, it has the table's strings only if `strings` is set too.
    """
    extras = _extras_of(table.config)
    if rows_only:
        kept = HALF_FIELDS | (STRING_FIELDS if strings else {})
        extras = {name: dtype for name, dtype in extras.items() if name in kept}
    saved = ops.mxrec_table_save_v2(
        *(table.handle, start, max_bytes, version),
        delta=False,
        rows_only=rows_only,
        extra_names=list(extras),
        extra_types=list(extras.values()),
    )
    return _named(saved, extras), saved.next


def snapshot_piece(
    table: TableResource, checkpoint: int, max_bytes: int = _PIECE_BYTES
) -> tuple[dict[str, tf.Tensor], bool]:
    """The next piece of the table's snapshot, and whether another follows."""
    extras = _extras_of(table.config)
    saved = ops.mxrec_table_read_snapshot(
        *(table.handle, checkpoint, max_bytes),
        extra_names=list(extras),
        extra_types=list(extras.values()),
    )
    return _named(saved, extras), bool(saved.next)


def _named(saved: Any, extras: Iterable[str]) -> dict[str, tf.Tensor]:
    return dict(zip([*FIELDS, *extras], [*saved[: len(FIELDS)], *saved.extras], strict=True))


def pieces(
    table: TableResource, max_bytes: int = _PIECE_BYTES, **options: Any
) -> Iterator[dict[str, tf.Tensor]]:
    """`options` are those of `piece_at`."""
    start = 0
    while True:
        piece, start = piece_at(table, start, max_bytes, **options)
        yield piece
        progress.advance(len(piece["keys"]), "rows")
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
        for name, dtype in _extras_for(table.config, piece).items()
    }
    ops.mxrec_table_restore_v2(
        *(table.handle, *(piece[name] for name in FIELDS), list(extras.values())),
        kind=kind,
        keeps_state=keeps_state,
        extra_names=list(extras),
    )


def lost_parts(config: TableConfig, piece: Mapping[str, Any]) -> set[str]:
    """What a table cannot hold of a saved piece, in words."""
    lost = {"strings"} if "string_keys" in piece and not config.storage.keep_strings else set()
    if "score_clock" in piece and not has_scores_for(config, piece):
        lost.add("scores")
    if config.storage.row_dtype != "float32" and f"{config.storage.row_dtype}_values" not in piece:
        lost.add("exact values")
    return lost


def has_scores_for(config: TableConfig, piece: Mapping[str, Any]) -> bool:
    policy = (None, "lru", "lfu").index(config.storage.scoring)
    return "score_clock" in piece and piece["score_clock"][0] == policy


def set_rows(table: TableResource, rule: str, steps: int | None, **rows: Any) -> None:
    """Sets `keys`, `values` and `optimizer_state`, and the table's step count unless it is None."""
    # The piece past the table's end has no rows, and brings the other counters back unchanged.
    piece = without_gradients(piece_at(table, INT64_MAX, 1)[0])
    if steps is not None:
        piece["counters"] = np.concatenate([[steps], piece["counters"][1:]])
    merge(table, piece | rows | {"optimizer": np.frombuffer(rule.encode(), np.uint8)}, "delta")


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
    if not table.config.is_save:
        return {}
    return header(table.config) | piece_at(table, 0, INT64_MAX)[0]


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


def checked(config: TableConfig, store: Mapping[str, Any]) -> dict[str, Any]:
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
