"""The named arrays in which a table is stored, whole or in pieces. See docs/formats.md."""

from collections.abc import Container, Mapping
from typing import Any

import ml_dtypes
import numpy as np

# The arrays that every table has, in the order of MxrecTableSaveV2 and MxrecTableRestoreV2. Those
# named `held_` are the gradients of an unfinished accumulation.
FIELDS = (
    *("keys", "values", "optimizer_state", "last_seen", "pending", "removed", "optimizer"),
    *("counters", "held_entries", "held_loss_scales", "held_keys", "held_shares"),
    *("held_upstream", "held_times", "held_latest"),
)
# The arrays that only some tables have. Strings are in no order, and may name keys of other ranks.
STRING_FIELDS = {"string_keys": "int64", "string_lengths": "int64", "string_bytes": "uint8"}
SCORE_FIELDS = {"scores": "int64", "score_clock": "int64"}
HALF_FIELDS = {"bfloat16_values": "uint16", "float16_values": "uint16"}
EXTRAS = STRING_FIELDS | SCORE_FIELDS | HALF_FIELDS
# Where "counters" holds the two that differ between the shards of a table.
SHARD_COUNTERS = slice(2, 4)

Piece = Mapping[str, Any]


def row_fields(piece: Container[str]) -> list[str]:
    """Returns the names of the arrays that have an entry for each row, unless they are empty."""
    return [name for name in (*FIELDS[:4], "scores", *HALF_FIELDS) if name in piece]


def is_piece(arrays: Piece) -> bool:
    groups = [set(FIELDS), *(set(g) for g in (STRING_FIELDS, SCORE_FIELDS) if g.keys() & arrays)]
    return arrays.keys() - HALF_FIELDS.keys() == set().union(*groups)


def values_of(piece: Piece) -> np.ndarray:
    """Returns the rows, in the type that the table stores."""
    for name, dtype in zip(HALF_FIELDS, (ml_dtypes.bfloat16, np.float16), strict=True):
        if name in piece:
            return np.asarray(piece[name]).view(dtype)
    return np.asarray(piece["values"])


def keys_without_row(delta: Piece) -> np.ndarray:
    """Returns the keys that a delta removes. A key that lost its row and came again is pending."""
    return np.concatenate([delta["removed"], np.asarray(delta["pending"])[:, 0]])


def without_gradients(piece: Piece) -> dict[str, Any]:
    return {name: array[:0] if name.startswith("held_") else array for name, array in piece.items()}


def rows_alone(piece: Piece, is_delta: bool) -> dict[str, Any]:
    """Returns the piece without its gradients and pending keys."""
    removed = keys_without_row(piece) if is_delta else piece["removed"]
    return {**without_gradients(piece), "pending": piece["pending"][:0], "removed": removed}
