"""`summary`."""

from collections.abc import Callable
from typing import Any

import keras

from mxrec._base.columns import aligned
from mxrec._training.anchor import tables_of


def summary(model: keras.Layer, print_fn: Callable[[str], Any] = print) -> None:
    """Prints the keys and bytes of each table of a model. Under mpirun they are this rank's.

    >>> layer = mxrec.SparseEmbedding(16, name="users")
    >>> layer.table.assign(range(1000), tf.zeros((1000, 16)))
    >>> mxrec.summary(layer)
    Table  Dim  Optimizer  Mode   Keys  Pending keys  Bytes in RAM  Bytes on disk
    users   16       adam   HBM  1,000             0       331,217              0
    Total                        1,000             0       331,217              0
    """
    rows: list[list[Any]] = []
    for table in tables_of(model):
        config, stats = table._config, table.stats()
        counts = (stats[name] for name in ("keys", "pending_keys", "bytes", "disk_bytes"))
        rows.append([config.name, config.dim, config.optimizer.rule, config.mode, *counts])
    total = ["Total", "", "", "", *(sum(row[column] for row in rows) for column in range(4, 8))]
    header = "Table", "Dim", "Optimizer", "Mode", "Keys", "Pending keys", "Bytes in RAM"
    print_fn(aligned([[*header, "Bytes on disk"], *rows, total]))
