"""Replays a chain of checkpoints into a new table."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from mxrec._checkpoint import arrays
from mxrec._checkpoint.directory import Checkpoint
from mxrec._checkpoint.manifest import Shard
from mxrec._table import table_state
from mxrec._table.core import TableCore

# The most removals that are held in memory at a time, at 12 bytes each, and twice while sorting.
MOST_REMOVALS = 1 << 22

_LOWEST, _HIGHEST = -(2**63), 2**63 - 1
_NO_KEYS = np.zeros(0, np.int64)


@dataclasses.dataclass(frozen=True)
class _Removals:
    """The keys from `low` to `high` whose rows a delta may take away, sorted."""

    low: int
    high: int
    keys: np.ndarray
    last: np.ndarray  # for each, the last such delta's place in the chain

    def lasting(self, piece: dict[str, Any], place: int) -> dict[str, Any]:
        """The piece's part in this range of keys, less the rows that a later delta removes."""
        keys = piece["keys"]
        kept = self._within(keys)
        if len(self.keys):
            at = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
            kept &= (self.keys[at] != keys) | (self.last[at] <= place)
        return {
            **piece,
            # An array that the table has no use for is empty.
            **{name: piece[name][kept[: len(piece[name])]] for name in arrays.row_fields(piece)},
            "pending": piece["pending"][self._within(piece["pending"][:, 0])],
            "removed": piece["removed"][self._within(piece["removed"])],
        }

    def _within(self, keys: np.ndarray) -> np.ndarray:
        return (self.low <= keys) & (keys <= self.high)

    def plus(self, more: list[tuple[np.ndarray, int]]) -> "_Removals":
        """`more` is keys, each lot with its place. The range shrinks to hold no more than fit."""
        keys = np.concatenate([self.keys, *(lot for lot, _ in more)])[::-1]
        last = np.concatenate([self.last, *(np.full(len(x), at, np.int32) for x, at in more)])[::-1]
        within = self._within(keys)
        keys, first = np.unique(keys[within], return_index=True)
        high = int(keys[MOST_REMOVALS]) - 1 if len(keys) > MOST_REMOVALS else self.high
        kept = slice(MOST_REMOVALS)
        return _Removals(self.low, high, keys[kept], last[within][first[kept]])


@dataclasses.dataclass(frozen=True)
class Staged:
    """What a table is to hold: all of it, or the changes to lay over what it has."""

    table: TableCore
    number: int  # in the checkpoint
    contents: TableCore
    removed: np.ndarray  # by the changes
    lost: set[str] = dataclasses.field(default_factory=set)  # see table_state.lost_parts
    scored: list[bool] = dataclasses.field(default_factory=list)  # whether each piece was


def whole(table: TableCore, chain: list[Checkpoint], number: int, rows_only: bool) -> Staged:
    """This rank's part of the chain's table `number`."""
    # Release 0.2 rounded every rank's slice up, so a shard that it saved may have one row more.
    saved, (capacity, _) = chain[-1].manifest.tables[number].shards, table.config.capacity
    spare = -(-capacity // table.shards) - table.own_capacity() if len(saved) == table.shards else 0
    staged = Staged(table, number, table.stage(rows_only, False, spare), _NO_KEYS)
    if not _may_overflow(table, chain, number):
        _replay(staged, chain, rows_only, lambda piece, _: piece)
        return staged
    # With no row that leaves again, the table only grows: it fits on the way if it does at the end.
    low = _LOWEST
    while low <= _HIGHEST:
        removals = _removals(table, chain, number, low)
        _replay(staged, chain, rows_only, removals.lasting)
        low = removals.high + 1
    return staged


def changes(table: TableCore, deltas: list[Checkpoint], number: int, rows_only: bool) -> Staged:
    """The same for the last deltas of a chain."""
    staged = Staged(table, number, table.stage(rows_only, for_deltas=True), _NO_KEYS)
    removed = []

    def note(piece: dict[str, Any], _: int) -> dict[str, Any]:
        keys = arrays.keys_without_row(piece)
        removed.append(keys[table.owns(keys)])
        return piece

    _replay(staged, deltas, rows_only, note)
    return dataclasses.replace(staged, removed=np.concatenate(removed))


def _may_overflow(table: TableCore, chain: list[Checkpoint], number: int) -> bool:
    """Whether the table could be over its cap at some time before the chain's end."""
    (shard, shards), (capacity, _) = table.shard(), table.config.capacity
    if not capacity or len(chain) == 1:
        return False
    saved = [checkpoint.manifest.tables[number].shards for checkpoint in chain]
    return any(len(each) != shards or each[shard].keys > capacity // shards for each in saved)


def own_shards(table: TableCore, checkpoint: Checkpoint, number: int) -> tuple[list[Shard], bool]:
    """The shards that hold keys of this rank, and whether they hold those of others too."""
    (shard, shards), saved = table.shard(), checkpoint.manifest.tables[number].shards
    return (saved, True) if len(saved) != shards else ([saved[shard]], False)


def _removals(table: TableCore, chain: list[Checkpoint], number: int, low: int) -> _Removals:
    found = _Removals(low, _HIGHEST, _NO_KEYS, np.zeros(0, np.int32))
    more: list[tuple[np.ndarray, int]] = []
    for place, checkpoint in enumerate(chain[1:], 1):
        for shard in own_shards(table, checkpoint, number)[0]:
            for piece in checkpoint.pieces(shard):
                keys = arrays.keys_without_row(piece)
                if table.config.storage.evicts:
                    # Only a row's last score may push another out.
                    keys = np.concatenate([keys, piece["keys"]])
                more.append((keys[table.owns(keys)], place))
                if sum(len(lot) for lot, _ in more) > MOST_REMOVALS:
                    found, more = found.plus(more), []
    return found.plus(more)


def _replay(
    staged: Staged,
    chain: list[Checkpoint],
    rows_only: bool,
    select: Callable[[dict[str, Any], int], dict[str, Any]],
) -> None:
    """`select` takes each piece, with its checkpoint's place in the chain."""
    contents = staged.contents
    for place, checkpoint in enumerate(chain):
        shards, resharded = own_shards(contents, checkpoint, staged.number)
        is_delta = checkpoint.manifest.parent is not None
        counted = np.zeros(2, np.int64)
        for shard in shards:
            for piece in checkpoint.pieces(shard):
                staged.lost.update(table_state.lost_parts(contents.config, piece))
                staged.scored.append(table_state.has_scores_for(contents.config, piece))
                own: Any = select(piece, place)
                if rows_only:
                    own = arrays.rows_alone(own, is_delta)
                if resharded:
                    own = contents.own_part(own)
                if checkpoint is not chain[-1]:
                    own = arrays.without_gradients(own)
                table_state.merge(contents, own, "delta" if is_delta else "piece")
            counted += piece["counters"][arrays.SHARD_COUNTERS]
        if resharded:
            # What all shards have counted goes to the first, so that the sums stay true.
            first = contents.shard()[0] == 0
            table_state.set_shard_counters(contents, piece, counted * first)
