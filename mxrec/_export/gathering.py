"""Brings a table's rows to rank 0, a piece at a time."""

from collections.abc import Iterator

import numpy as np

from mxrec._checkpoint import arrays
from mxrec._comm import together
from mxrec._table import exchanges, table_state
from mxrec._table.core import TableCore

OP = "export_model"
_PIECE_BYTES = 2 << 20


def gathered(table: TableCore, version: int, with_rows: bool) -> Iterator[dict[str, np.ndarray]]:
    """Yields "keys" and, `with_rows`, "rows" and the arrays of any strings that the table keeps.

    Every rank calls it, and only rank 0 gets any.
    """
    options = {"version": version, "rows_only": True, "strings": with_rows}
    pieces, more = table_state.pieces(table, _PIECE_BYTES, **options), table.config.is_save
    is_wanted = table.shards > 1 or together.rank_and_size()[0] == 0
    parts: dict[str, np.ndarray] = {}
    while more:
        piece = next(pieces, None) if is_wanted or not parts else None
        if piece is not None:
            parts = {x: np.asarray(piece[x]) for x in ("keys", *arrays.STRING_FIELDS) if x in piece}
            parts |= {"rows": arrays.values_of(piece)} if with_rows else {}
        if piece is None or not is_wanted:
            parts = {name: array[:0] for name, array in parts.items()}
        if more := any(together.all_gather(OP, piece is not None)):
            own = list(parts.values())
            joined = exchanges.gather_rows(table.name, *own) if table.shards > 1 else own
            yield dict(zip(parts, joined, strict=True))
