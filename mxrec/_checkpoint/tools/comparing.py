"""Compares the tables of two checkpoints."""

import contextlib
import dataclasses
import itertools

import numpy as np

from mxrec._checkpoint import arrays, erasures
from mxrec._checkpoint.directory import Checkpoint
from mxrec._checkpoint.tools import rows
from mxrec._checkpoint.tools.rows import StoredRows

_MOST_MOVED = 10


@dataclasses.dataclass(frozen=True)
class Move:
    """One of the keys that moved most.

    Attributes:
        key: The key.
        distance: The Euclidean distance between its two rows. It is infinite if either has NaN.
        string: Its string id, if the table keeps strings.
    """

    key: int
    distance: float
    string: str | None = None


@dataclasses.dataclass(frozen=True)
class TableDiff:
    """How one table differs between two steps.

    Attributes:
        table: The table's name.
        added: How many keys have a row at the second step only.
        removed: How many have one at the first step only.
        changed: How many have rows that differ.
        unchanged: How many have equal rows.
        mean_distance: The mean Euclidean distance that the changed rows moved, or 0.
        max_distance: The largest such distance.
        moved_most: Up to 10 keys, those that moved furthest first.
    """

    table: str
    added: int = 0
    removed: int = 0
    changed: int = 0
    unchanged: int = 0
    mean_distance: float = 0.0
    max_distance: float = 0.0
    moved_most: list[Move] = dataclasses.field(default_factory=list)


def diff(before: list[Checkpoint], after: list[Checkpoint]) -> list[TableDiff]:
    """A table that only one step has, or that changed its dim, is all added or removed."""
    old, new = before[-1].manifest, after[-1].manifest
    found, pairs, matched = [], erasures.pairs_of(new.tables, old.tables), set()
    for number, name in enumerate(rows.table_names(new)):
        if (place := pairs.get(number)) is not None and old.tables[place].dim == new.tables[
            number
        ].dim:
            matched.add(place)
            found.append(_compare(name, StoredRows(before, place), StoredRows(after, number)))
        else:
            found.append(TableDiff(name, added=sum(x.keys for x in new.tables[number].shards)))
    for number, name in enumerate(rows.table_names(old)):
        if number not in matched:
            found.append(TableDiff(name, removed=sum(x.keys for x in old.tables[number].shards)))
    return found


def _compare(name: str, before: StoredRows, after: StoredRows) -> TableDiff:
    pairs = zip(before.chain, after.chain, strict=False)
    common = [a for a, _ in itertools.takewhile(lambda x: x[0].folder == x[1].folder, pairs)]
    dim = after.chain[-1].manifest.tables[after.number].dim
    record = np.dtype([("key", "<i8"), ("side", "<i8"), ("row", "<f4", (dim,))])
    with contextlib.ExitStack() as end:
        current = before.current(end), after.current(end)
        buckets = rows.Buckets(end, record, sum(int(np.count_nonzero(x)) for x in current))
        # A row that both steps take from the same file is unchanged, and needs no comparison.
        unchanged = start = 0
        for piece, span in StoredRows(common, after.number).pieces():
            both = current[0][span] & current[1][span]
            unchanged, start = unchanged + int(both.sum()), span.stop
            for side in 0, 1:
                _add(buckets, piece, current[side][span] & ~both, side)
        for side, stored in enumerate((before, after)):
            for piece, span in StoredRows(stored.chain[len(common) :], stored.number).pieces():
                _add(buckets, piece, current[side][start:][span], side)
        result = _summed_up(name, buckets, unchanged)
    return dataclasses.replace(result, moved_most=_with_strings(result.moved_most, after))


def _add(buckets: rows.Buckets, piece: arrays.Piece, chosen: np.ndarray, side: int) -> None:
    buckets.add(key=piece["keys"][chosen], side=side, row=arrays.values_of(piece)[chosen])


def _summed_up(name: str, buckets: rows.Buckets, unchanged: int) -> TableDiff:
    only, changed, total = np.zeros(2, np.int64), 0, 0.0
    moves: list[Move] = []
    for records in buckets.sorted():
        firsts = np.flatnonzero(records["key"][1:] == records["key"][:-1])
        only += np.bincount(records["side"], minlength=2) - len(firsts)
        one, other = records["row"][firsts], records["row"][firsts + 1]
        differs = (one.view(np.int32) != other.view(np.int32)).any(1)
        distances = np.linalg.norm(one[differs].astype(np.float64) - other[differs], axis=1)
        distances[np.isnan(distances)] = np.inf
        keys = records["key"][firsts[differs]]
        changed, unchanged = changed + len(keys), unchanged + len(firsts) - len(keys)
        total += float(distances.sum())
        top = np.argsort(-distances, kind="stable")[:_MOST_MOVED]
        moves += map(Move, keys[top].tolist(), distances[top].tolist())
        moves = sorted(moves, key=lambda move: (-move.distance, move.key))[:_MOST_MOVED]
    removed, added = only.tolist()
    furthest = moves[0].distance if moves else 0.0
    return TableDiff(
        name, added, removed, changed, unchanged, total / max(changed, 1), furthest, moves
    )


def _with_strings(moves: list[Move], stored: StoredRows) -> list[Move]:
    wanted = np.sort([move.key for move in moves])
    strings: dict[int, bytes] = {}
    for piece in stored.scan(*arrays.STRING_FIELDS) if moves else ():
        if piece and arrays.is_among(piece["string_keys"], wanted).any():
            found = arrays.strings_of(piece) or {}
            strings |= {key: found[key] for key in wanted.tolist() if key in found}
    return [dataclasses.replace(x, string=arrays.as_text(strings.get(x.key))) for x in moves]
