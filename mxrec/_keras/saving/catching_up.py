"""Brings tables to a checkpoint: by the deltas that they lack if they can, and else anew."""

import dataclasses
import itertools

import tensorflow as tf

from mxrec._base import progress
from mxrec._checkpoint.directory import Checkpoint, Directory
from mxrec._keras.saving import staging
from mxrec._table import table_state
from mxrec._table.core import Baseline, TableCore
from mxrec._tf.library import ops

# Deltas are staged in RAM, which a table on SSD may not have much of.
MOST_SSD_DELTA_BYTES = 256 << 20


class CatchUp:
    """Making one reads and checks every file that it needs. Only `apply` changes the tables."""

    def __init__(
        self,
        store: Directory,
        newest: Checkpoint,
        pairs: list[tuple[TableCore, int]],
        rows_only: bool,
        partly: bool,
    ) -> None:
        """Each table comes with its number in the checkpoint. `partly`, one may lose any rows."""
        self._newest, self._pairs, self._rows_only = newest, pairs, rows_only
        # No delta has what an erase changes, so after one the tables are read anew.
        is_erased = all(table.erased == set(newest.manifest.erased) for table, _ in pairs)
        self._baselines = _common_baselines(pairs, rows_only) if is_erased else []
        self._staged: list[staging.Staged] = []
        self._steps: list[int] = []
        self._in_place = True
        baseline = self._baselines[0] if self._baselines else None
        if baseline and (baseline.checkpoint, baseline.changed) == (
            newest.manifest.id,
            newest.changed,
        ):
            return
        chain: list[Checkpoint] = []
        for checkpoint in store.ancestry(newest):
            chain.insert(0, checkpoint)
            follows = baseline is not None and checkpoint.manifest.parent_id == baseline.checkpoint
            follows &= all(each.has_every_row for each in self._baselines)
            if follows and all(_has_room(table, chain, number) for table, number in pairs):
                break
        else:
            self._in_place = False
        for (table, number), checkpoint in itertools.product(pairs, chain):
            shards = staging.own_shards(table, checkpoint, number)[0]
            progress.expect(sum(shard.file.bytes for shard in shards), "bytes")
        stage = staging.changes if self._in_place else staging.whole
        self._staged = [stage(table, chain, number, rows_only) for table, number in pairs]
        for staged in self._staged:
            if staged.contents.left_out() and not (partly or all(staged.scored)):
                size, argument = staged.table.config.capacity
                raise ValueError(
                    f"Table '{staged.table.name}' has {argument}={size}, and the "
                    "checkpoint has more rows, without the scores that would tell which to keep. "
                    "Raise that size, or pass skip_mismatch=True to keep any of them."
                )
            staged.contents.warn_of_left_out(staged.contents.left_out())
            self._steps.append(int(staged.contents.stats().steps))

    def _lost(self, staged: staging.Staged) -> frozenset[str]:
        config, saved = staged.table.config, self._newest.manifest.tables[staged.number]
        parts = [*staged.lost] + ["least used rows"] * bool(staged.contents.left_out())
        if not config.optimizer.follows and config.optimizer.rule != saved.optimizer:
            parts.append("optimizer state")
        earlier = (
            staged.table.baseline.lost if self._in_place and staged.table.baseline else frozenset()
        )
        return earlier | {f"the {part} of table '{config.name}'" for part in parts}

    def lost(self) -> frozenset[str]:
        """What the tables cannot hold of the checkpoint, in words. Call it before `apply`."""
        each = (
            map(self._lost, self._staged)
            if self._staged
            else (baseline.lost for baseline in self._baselines)
        )
        return frozenset().union(*each)

    def apply(self, whole_model: bool, with_rates: bool) -> None:
        """With `whole_model`, training can go on from here, and so can the chain of deltas."""
        described, bases, rates = self._newest.manifest, [], []
        for table, number in self._pairs:
            config, saved = table.config, described.tables[number]
            continues = not self._rows_only and table_state.has_optimizer(config, saved.optimizer)
            bases.append(described.id if continues and whole_model else 0)
            if bases[-1] and with_rates:
                rates.append((config, saved.learning_rate))
        complete = [not each.contents.left_out() for each in self._staged]
        losses = list(map(self._lost, self._staged))
        if not self._in_place:
            for staged, base in zip(self._staged, bases, strict=True):
                staged.table.adopt(staged.contents, base)
        elif self._staged:
            ops.mxrec_table_overlay(
                [each.table.handle for each in self._staged],
                [each.contents.handle for each in self._staged],
                [each.removed for each in self._staged],
                [baseline.version for baseline in self._baselines],
                bases,
            )
        for staged, is_complete, lost in zip(self._staged, complete, losses, strict=True):
            version = int(staged.contents.stats().version)
            held = described.id, staged.number, version, self._rows_only, self._newest.changed
            staged.table.baseline = Baseline(*held, lost, is_complete)
            staged.table.is_mid_step, staged.table.erased = False, frozenset(described.erased)
        for config, rate in rates:
            table_state.set_learning_rate(config, rate)

    def incoming(self) -> list[TableCore]:
        """Returns the tables into which the new rows have been read."""
        return [each.contents for each in self._staged]

    def has_been_trained(self) -> bool:
        """Whether any table has taken a step since `apply`."""
        return self._steps != [int(each.table.stats().steps) for each in self._staged]


def _common_baselines(pairs: list[tuple[TableCore, int]], rows_only: bool) -> list[Baseline]:
    """What each table holds if that is one checkpoint, unchanged, and else nothing."""
    found = [table.baseline for table, _ in pairs if table.baseline is not None]
    if len(found) != len(pairs):
        return []
    try:
        now = [
            dataclasses.replace(
                found[0], number=number, version=int(table.stats().version), rows_only=rows_only
            )
            for table, number in pairs
        ]
    except tf.errors.FailedPreconditionError:
        return []  # An anchor was set, so the rows are not the right ones.
    return found if found == now else []


def _has_room(table: TableCore, deltas: list[Checkpoint], number: int) -> bool:
    """Whether the deltas are sure to fit: in memory, and then within the table's bound."""
    shards = [staging.own_shards(table, delta, number)[0] for delta in deltas]
    size = sum(shard.file.bytes for own in shards for shard in own)
    if table.config.storage.mode == "SSD" and size > MOST_SSD_DELTA_BYTES:
        return False
    bound = table.own_capacity()
    return not bound or sum(shard.keys for shard in shards[-1]) <= bound
