"""Writes a snapshot of each table to its file, while training may go on. See snapshot.h."""

import contextlib
import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any

import numpy as np

from mxrec._base import progress
from mxrec._base.arguments import INT64_MAX
from mxrec._checkpoint import blocks, files
from mxrec._checkpoint.directory import shard_name
from mxrec._table import table_state
from mxrec._table.core import TableCore
from mxrec._tf.library import ops

# The tables share this for copies of the rows that training changes before they are written.
MOST_BACKLOG_BYTES = 64 << 20
# Each open file takes a descriptor or, on a remote file system, a large buffer.
_MOST_LOCAL_FILES, _MOST_REMOTE_FILES = 128, 8


class Snapshots:
    """A snapshot of each table, which lasts until `end`. Only rank 0 writes a replicated one."""

    def __init__(self, tables: Sequence[TableCore], checkpoint: int, rank: int) -> None:
        self._tables, self._checkpoint, self._rank = tables, checkpoint, rank
        self._limits: dict[int, int] = {}
        self._gradients: dict[int, Any] = {}

    def take(self, stats: Sequence[Any], delta: bool, in_background: bool) -> None:
        """Changes wait for a snapshot that is read `in_background`, and spoil any other."""
        sizes = [int(each.bytes) + int(each.disk_bytes) for each in stats]
        total = max(sum(sizes), 1)
        for number, table in sorted(enumerate(self._tables), key=lambda item: sizes[item[0]]):
            # Half is shared evenly, because a batch changes much of a small table.
            share = (sizes[number] / total + 1 / len(sizes)) / 2
            holds_back = in_background and self._rank < table.shards
            limit = self._limits[number] = int(MOST_BACKLOG_BYTES * share) + 1 if holds_back else 0
            # The piece past the table's end has no rows, but has an accumulation's gradients.
            end = table_state.piece_at(table, INT64_MAX, 1)[0]
            if len(end["held_entries"]):
                self._gradients[number] = end
            ops.mxrec_table_begin_snapshot(table.handle, self._checkpoint, delta, limit, holds_back)

    def end(self, saved: bool) -> None:
        """Only the first call counts."""
        tables, self._tables = self._tables, ()
        for table in tables:
            ops.mxrec_table_end_snapshot(table.handle, self._checkpoint, saved)

    def write(self, folder: str, stop: threading.Event) -> dict[int, blocks.File]:
        """Goes from the smallest table up, but turns to any that training is about to wait for."""
        left = [number for number in self._limits if self._rank < self._tables[number].shards]
        if left and self._rank > 0 and files.status(folder) is None:
            raise ValueError(
                f"Rank {self._rank} cannot see {folder}. Use a directory that all ranks share."
            )
        most_open = _MOST_LOCAL_FILES if files.local(folder) else _MOST_REMOTE_FILES
        writers: dict[int, blocks.Writer] = {}
        opened: dict[int, contextlib.ExitStack] = {}
        with contextlib.ExitStack() as all_files, ThreadPoolExecutor(1) as beside:
            while left:
                if stop.is_set():
                    raise CancelledError
                number = self._most_urgent(left if len(opened) < most_open else list(opened))
                if number not in opened:
                    opened[number] = all_files.enter_context(contextlib.ExitStack())
                    path = f"{folder}/{shard_name(number, self._rank)}"
                    file = opened[number].enter_context(files.writing(path))
                    writers[number] = blocks.Writer(path, file, beside)
                if not self._write_piece(number, writers[number]):
                    left.remove(number)
                    opened.pop(number).close()
        return {number: writer.written for number, writer in writers.items()}

    def _most_urgent(self, numbers: list[int]) -> int:
        limits = np.array([self._limits[number] for number in numbers])
        if len(numbers) == 1 or not limits.all():
            return numbers[0]
        handles = [self._tables[number].handle for number in numbers]
        fullness = ops.mxrec_table_snapshot_backlogs(handles).numpy() / limits
        return numbers[fullness.argmax() if fullness.max() > 0.5 else 0]

    def _write_piece(self, number: int, writer: blocks.Writer) -> bool:
        """Returns whether the table has more."""
        piece, has_more = table_state.snapshot_piece(self._tables[number], self._checkpoint)
        writer.add(piece)
        progress.advance(len(piece["keys"]), "rows")
        if not has_more and number in self._gradients:
            writer.add(self._gradients.pop(number))
        return has_more
