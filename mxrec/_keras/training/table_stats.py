"""`mxrec.callbacks.TableStats`."""

import contextlib
import os
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mxrec._base import arguments
from mxrec._checkpoint import files
from mxrec._comm import together
from mxrec._keras.anchor import tables_of
from mxrec._table.core import TableCore
from mxrec._table.table import Table

_NOT_SUMMED = "steps", "clock", "skipped_steps", "cache_hit_rate"
_BUCKETS = 30


class TableStats(keras.callbacks.Callback):
    """Adds each table's figures to the logs of each epoch, as `<table>/<figure>`.

    They are its `stats()`; the epoch's `new_keys`, `evicted_keys` and `miss_rate`; and the
    `value_mean`, `value_std` and `row_norm` of a sample of its rows. With `log_dir` it writes them
    there for TensorBoard too, with histograms of the sample. Under mpirun, counts are those of the
    whole table. Tables that share a name have their place after it, as in `ids:1`.
    """

    def __init__(self, log_dir: str | os.PathLike[str] | None = None) -> None:
        super().__init__()
        self._log_dir = None if log_dir is None else files.path_of(log_dir)
        if (
            (path := self._log_dir)
            and not files.local(path)
            and files.driver(path).protocol != "tensorflow"
        ):
            raise ValueError(f"TensorFlow cannot write logs to {path}. Use a local `log_dir`.")
        self._before: dict[TableCore, dict[str, Any]] = {}

    def on_train_begin(self, logs: Any = None) -> None:
        self._before = {table: _counts(table) for table in tables_of(self.model)}

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        figures: dict[str, Any] = {}
        histograms: dict[str, np.ndarray] = {}
        tables = tables_of(self.model)
        names = arguments.told_apart([table.name for table in tables])
        for table, name in zip(tables, names, strict=True):
            counts = _counts(table)
            # One shard's keys are a fair sample of all.
            rows = Table(table).sample()[1].numpy().astype(np.float64)
            norms = np.linalg.norm(rows, axis=1)
            spread = together.all_gather("table statistics", _spread(rows, norms))[0]
            own = counts | _changes(self._before.get(table, {}), counts) | spread
            self._before[table] = counts
            figures |= {f"{name}/{figure}": value for figure, value in own.items()}
            histograms |= {f"{name}/values": rows, f"{name}/row_norms": norms}
        if logs is not None:
            logs.update(figures)
        if self._log_dir is not None and together.rank_and_size()[0] == 0:
            _write(self._log_dir, epoch, figures, histograms)


def _counts(table: TableCore) -> dict[str, Any]:
    shards = together.all_gather("table statistics", Table(table).stats())
    counts = {}
    for name in shards[0]:
        # Each replica has the same keys, but lookups of its own.
        parts = shards if name in ("looked_up", "missed") else shards[: table.shards]
        total = sum(part[name] for part in parts)
        counts[name] = total / len(parts) if name in _NOT_SUMMED and len(parts) > 1 else total
    return counts


def _changes(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    def gained(name: str) -> int:
        return after[name] - before.get(name, 0)

    miss_rate = gained("missed") / max(gained("looked_up"), 1)
    return {
        "new_keys": gained("inserted"),
        "evicted_keys": gained("evicted"),
        "miss_rate": miss_rate,
    }


def _spread(rows: np.ndarray, norms: np.ndarray) -> dict[str, float]:
    """NaN for an empty table."""
    figures = (rows.mean(), rows.std(), norms.mean()) if len(rows) else (np.nan,) * 3
    return dict(zip(("value_mean", "value_std", "row_norm"), map(float, figures), strict=True))


def _write(
    log_dir: str, epoch: int, figures: dict[str, Any], histograms: dict[str, np.ndarray]
) -> None:
    """tf.summary.scalar and its like need TensorBoard itself to be installed."""

    def write(name: str, value: Any, plugin: str) -> None:
        metadata = tf.compat.v1.SummaryMetadata(plugin_data={"plugin_name": plugin})
        tf.summary.write(name, value, epoch, metadata)

    writer = tf.summary.create_file_writer(log_dir)
    with contextlib.closing(writer), writer.as_default():
        for name, value in figures.items():
            write(name, float(value), "scalars")
        for name, values in histograms.items():
            counts, edges = np.histogram(values[np.isfinite(values)], _BUCKETS)
            write(name, np.stack([edges[:-1], edges[1:], counts], 1), "histograms")
