"""Reads the rows that a table has at a checkpoint, in memory that does not grow with them.

A key's row is the one in the last checkpoint of the chain that names the key. To find which
that is, the keys are sorted in temporary files.
"""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mxrec._base import arguments, progress
from mxrec._checkpoint import arrays, blocks, choosing, files
from mxrec._checkpoint.directory import Checkpoint
from mxrec._checkpoint.manifest import Manifest
from mxrec._checkpoint.tools import hashes

# About this much is sorted in memory at a time.
BUCKET_BYTES = 16 << 20
_MENTION = np.dtype([("key", "<i8"), ("row", "<i8")])  # The row is -1 where the key is removed.


def table_names(saved: Manifest) -> list[str]:
    return arguments.told_apart([table.name for table in saved.tables])


def chain_at(path: str, step: int | None) -> list[Checkpoint]:
    store, name = choosing.choose(path, arguments.optional_integer("step", step, low=0))
    return store.chain(name)


class Buckets:
    """Temporary files of records. All records of a key are in one file, in the order added."""

    def __init__(self, end: contextlib.ExitStack, dtype: np.dtype, count: int) -> None:
        """`count` is how many records there will be."""
        self._folder = end.enter_context(tempfile.TemporaryDirectory(prefix="mxrec-"))
        self._dtype, self._files = dtype, 1 + count * dtype.itemsize // BUCKET_BYTES
        self._waiting: list[np.ndarray] = []

    def add(self, **fields: Any) -> None:
        self._waiting.append(records := np.empty(len(fields["key"]), self._dtype))
        for name, values in fields.items():
            records[name] = values
        if sum(each.nbytes for each in self._waiting) >= BUCKET_BYTES:
            self._write()

    def _write(self) -> None:
        records, self._waiting = np.concatenate([np.empty(0, self._dtype), *self._waiting]), []
        # Inverting the keys keeps this hash apart from that of the shards.
        owners = hashes.owners(~records["key"], self._files)
        order = np.argsort(owners.astype(np.min_scalar_type(self._files)), kind="stable")
        ends = np.cumsum(np.bincount(owners, minlength=self._files))
        for number, places in enumerate(np.split(order, ends[:-1])):
            with files.reported(self._folder), open(f"{self._folder}/{number}", "ab") as file:
                file.write(records[places].data)

    def sorted(self) -> Iterator[np.ndarray]:
        """Yields each file's records, by key and then in the order added."""
        self._write()
        for number in range(self._files):
            records = np.fromfile(f"{self._folder}/{number}", self._dtype)
            yield records[np.argsort(records["key"], kind="stable")]


@dataclasses.dataclass(frozen=True)
class StoredRows:
    """All rows in the files of one table of a chain, numbered from the oldest on."""

    chain: Sequence[Checkpoint]
    number: int

    def _files(self) -> list[tuple[Checkpoint, Any]]:
        return [(c, shard) for c in self.chain for shard in c.manifest.tables[self.number].shards]

    def size(self) -> int:
        return sum(shard.file.bytes for _, shard in self._files())

    def scan(self, *names: str) -> Iterator[dict[str, np.ndarray]]:
        """Yields only these arrays of each piece, quickly, without checking any checksum."""
        for checkpoint, shard in self._files():
            yield from blocks.scan(checkpoint.folder, shard.file, names)

    def count(self) -> int:
        return sum(len(piece["keys"]) for piece in self.scan("keys"))

    def current(self, end: contextlib.ExitStack) -> np.ndarray:
        """Returns whether each row is its key's row at the chain's end. The array is in a file."""
        count = self.count()
        if len(self.chain) == 1 or not count:
            return np.broadcast_to(True, count)
        removals = sum(len(arrays.keys_without_row(x)) for x in self.scan("removed", "pending"))
        mentions, start = Buckets(end, _MENTION, count + removals), 0
        for piece in self.scan("keys", "removed", "pending"):
            mentions.add(key=arrays.keys_without_row(piece), row=-1)
            mentions.add(
                key=piece["keys"], row=np.arange(start, start := start + len(piece["keys"]))
            )
        with tempfile.TemporaryFile() as file:  # The mapping keeps the file.
            result = np.memmap(file, bool, "w+", shape=count)
        for records in mentions.sorted():
            is_last = np.append(records["key"][1:] != records["key"][:-1], True)[: len(records)]
            result[records["row"][is_last & (records["row"] >= 0)]] = True
        return result

    def pieces(self) -> Iterator[tuple[dict[str, Any], slice]]:
        """Yields each piece once its checksum is verified, with the numbers of its rows."""
        progress.expect(self.size(), "bytes")
        start = 0
        for checkpoint, shard in self._files():
            for piece in blocks.read_ahead(checkpoint.pieces(shard)):
                yield piece, slice(start, start := start + len(piece["keys"]))
