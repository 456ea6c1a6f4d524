"""Brings a table's rows to rank 0, a piece at a time."""

from collections.abc import Iterator

import numpy as np

from mxrec._checkpoint import arrays
from mxrec._comm import together
from mxrec._table import exchanges, table_state
from mxrec._table.core import TableCore

OP = "export_model"
_PIECE_BYTES = 2 << 20


def gathered(table: TableCore, version: int, count: int) -> Iterator[list[np.ndarray]]:
    """Yields the first `count` of keys and rows. Every rank calls it, and only rank 0 gets any."""
    pieces = table_state.pieces(table, _PIECE_BYTES, version=version, rows_only=True)
    more = table.config.is_save
    is_wanted = table.shards > 1 or together.rank_and_size()[0] == 0
    parts: list[np.ndarray] = []
    while more:
        piece = next(pieces, None) if is_wanted or not parts else None
        if piece is not None:
            parts = [np.asarray(piece["keys"]), arrays.values_of(piece)][:count]
        if piece is None or not is_wanted:
            parts = [array[:0] for array in parts]
        if more := any(together.all_gather(OP, piece is not None)):
            yield (exchanges.gather_rows(table.name, *parts) if table.shards > 1 else parts)
