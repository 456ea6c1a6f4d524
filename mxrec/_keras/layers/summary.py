"""`summary`."""

from collections.abc import Callable
from typing import Any

import keras

from mxrec._base.columns import aligned
from mxrec._keras.anchor import tables_of
from mxrec._table import table_state
from mxrec._table.core import TableCore
from mxrec._table.table import Table

_COUNTS = {
    "keys": "Keys",
    "pending_keys": "Pending keys",
    "bytes": "Bytes in RAM",
    "disk_bytes": "Bytes on disk",
    "inserted": "Inserted",
    "evicted": "Evicted",
}


def summary(model: keras.Layer, print_fn: Callable[[str], Any] = print) -> None:
    """Prints the figures of each table of a model. Under mpirun they are this rank's.

    "Missed" is the share of the ids looked up in this process that had no row.

    >>> layer = mxrec.SparseEmbedding(16, optimizer="adam", name="users")
    >>> layer.table.assign(range(1000), tf.zeros((1000, 16)))
    >>> _ = layer([1, 2, 3, -1])
    >>> mxrec.summary(layer)
    Table  Dim  Optimizer  Mode   Keys  Pending keys  Bytes in RAM  Bytes on disk  Inserted  Evicted  Missed
    users   16       adam   HBM  1,000             0       331,273              0     1,000        0   25.0%
    Total                        1,000             0       331,273              0     1,000        0   25.0%
    """  # noqa: E501
    tables = tables_of(model)
    stats = [Table(table).stats() for table in tables]
    rows = [
        [t.name, t.config.dim, _optimizer_of(t, own), t.config.storage.mode, *_figures([own])]
        for t, own in zip(tables, stats, strict=True)
    ]
    header = ["Table", "Dim", "Optimizer", "Mode", *_COUNTS.values(), "Missed"]
    print_fn(aligned([header, *rows, ["Total", "", "", "", *_figures(stats)]]))


def _optimizer_of(table: TableCore, stats: dict[str, Any]) -> str:
    """Returns the name of the table's update rule, or "-" if it has none yet.

    A table that follows the model's optimizer gets its rule at its first step.
    """
    rule = table_state.rule_of(table)
    return "-" if table.config.optimizer.follows and rule == "sgd" and not stats["steps"] else rule


def _figures(stats: list[dict[str, Any]]) -> list[Any]:
    """Returns the columns of counts for one line, summed over the given tables."""
    *counts, missed, looked_up = (
        sum(each[name] for each in stats) for name in (*_COUNTS, "missed", "looked_up")
    )
    return [*counts, f"{missed / looked_up:.1%}" if looked_up else "-"]
