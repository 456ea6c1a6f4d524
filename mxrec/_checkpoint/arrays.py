"""The named arrays in which a table is stored, whole or in pieces. See docs/formats.md."""

import importlib
import itertools
from collections.abc import Callable, Container, Mapping
from typing import Any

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


def dtype_of(name: str) -> np.dtype:
    if name == "bfloat16":
        importlib.import_module("ml_dtypes")  # It teaches NumPy the type, and is slow to import.
    return np.dtype(name)


def row_fields(piece: Container[str]) -> list[str]:
    """Returns the names of the arrays that have an entry for each row, unless they are empty."""
    return [name for name in (*FIELDS[:4], "scores", *HALF_FIELDS) if name in piece]


def is_piece(arrays: Piece) -> bool:
    groups = [set(FIELDS), *(set(g) for g in (STRING_FIELDS, SCORE_FIELDS) if g.keys() & arrays)]
    return arrays.keys() - HALF_FIELDS.keys() == set().union(*groups)


def values_of(piece: Piece) -> np.ndarray:
    """Returns the rows, in the type that the table stores."""
    for name in HALF_FIELDS.keys() & piece.keys():
        return np.asarray(piece[name]).view(dtype_of(name.removesuffix("_values")))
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


def is_among(keys: np.ndarray, sorted_keys: np.ndarray) -> np.ndarray:
    if not len(sorted_keys):
        return np.zeros(len(keys), bool)
    return sorted_keys.take(np.searchsorted(sorted_keys, keys), mode="clip") == keys


def split_strings(text: np.ndarray, lengths: np.ndarray) -> list[bytes]:
    data, ends = text.tobytes(), np.cumsum(lengths).tolist()
    return [data[start:end] for start, end in itertools.pairwise([0, *ends])]


def strings_of(piece: Piece) -> dict[int, bytes] | None:
    """Returns the string of each key that has one, or None if the table keeps no strings."""
    if "string_keys" not in piece:
        return None
    strings = split_strings(piece["string_bytes"], piece["string_lengths"])
    return dict(zip(piece["string_keys"].tolist(), strings, strict=True))


def as_text(string: bytes | None) -> str | None:
    return None if string is None else string.decode(errors="backslashreplace")


def usage_of(scores: np.ndarray, clock: np.ndarray) -> np.ndarray:
    """Returns scores as `table.usage` gives them. It is the twin of UsageClock::Usage."""
    policy, now = clock[:2].tolist()
    if policy == 1:  # LRU
        return scores.astype(np.float64)
    bits, most = (scores >> 8) - (now << 23), np.float32(2**24).view(np.int32)
    counts = np.where(bits < 1 << 23, 0, np.minimum(bits, most)).astype(np.int32)
    return counts.view(np.float32).astype(np.float64)


def _kept(piece: Piece, keeps: Callable[[str, np.ndarray], np.ndarray]) -> dict[str, Any]:
    """`keeps` takes the name and the contents of an array of keys, and says which of them stay."""
    result = dict(piece)
    # Each array of keys, with the arrays that have an entry for each of its keys or are empty.
    groups = {
        "keys": row_fields(piece),
        "pending": ["pending"],
        "held_keys": ["held_keys", "held_shares", "held_upstream", "held_times"],
        "string_keys": ["string_keys", "string_lengths"],
    }
    for name in groups.keys() & piece.keys():
        keys = piece[name][:, 0] if name == "pending" else piece[name]
        if (kept := keeps(name, keys)).all():
            continue
        for each in (each for each in groups[name] if len(piece[each])):
            # An array may be flat, with several values for each key.
            result[each] = piece[each].compress(np.repeat(kept, len(piece[each]) // len(keys)), 0)
        if name == "string_keys":
            result["string_bytes"] = piece["string_bytes"][np.repeat(kept, piece["string_lengths"])]
        if name == "held_keys":
            entries = piece["held_entries"].reshape(-1, 3).copy()  # The last column counts terms.
            owners = np.repeat(np.arange(len(entries)), entries[:, 2])
            entries[:, 2] = np.bincount(owners[kept], minlength=len(entries))
            result["held_entries"] = entries.reshape(piece["held_entries"].shape)
    return result


def without_keys(piece: Piece, sorted_keys: np.ndarray) -> dict[str, Any]:
    """Returns the piece without the rows, counts, gradients and strings of these keys."""
    return _kept(piece, lambda _, keys: ~is_among(keys, sorted_keys))


def without_rows(piece: Piece) -> dict[str, Any]:
    """Returns the piece as a delta that changes no key. Its gradients stay, with their strings."""

    def keeps(name: str, keys: np.ndarray) -> np.ndarray:
        return np.isin(keys, piece["held_keys"]) & (name in ("held_keys", "string_keys"))

    return _kept(piece, keeps) | {"removed": piece["removed"][:0].copy()}
