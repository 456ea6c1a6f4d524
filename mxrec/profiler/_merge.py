"""Merges the traces of one recording into a matrix."""

import collections
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mxrec.profiler import _trace
from mxrec.profiler._batch_counter import BatchCounter
from mxrec.profiler._matrix import Links, Matrix, RankTimes, Standard

# A packet is large over the smallest probed size that reaches this share of the peak.
_NEAR_PEAK = 0.8


class _End(NamedTuple):
    """One rank's record of a transfer."""

    rank: int
    op: str
    link: tuple[int, int, str]
    size: int
    transit_ns: int


def read(paths: Sequence[Path]) -> Matrix:
    readers = _open(paths)
    first = next(iter(readers.values()))
    size = len(first.header.transports)
    merger = _Merger(readers, size, first.header.probe)
    # Reading side by side keeps only about one exchange's transfers unmatched.
    for entries in itertools.zip_longest(*readers.values()):
        merger.add({rank: entry for rank, entry in zip(readers, entries, strict=True) if entry})
    matrix = merger.finish()

    if not matrix.ops:
        hint = ", since the job had one rank" if size == 1 else ""
        raise ValueError(f"{first.path}: the recording holds no transfer{hint}")
    for reader in readers.values():
        if reader.end != "done":
            cause = "is cut short" if reader.end is None else "stopped at the size limit"
            matrix.warnings.append(
                f"{reader.path} {cause}; its first {reader.exchanges:,} exchanges were read."
            )
    if missing := [rank for rank in range(size) if rank not in readers]:
        matrix.warnings.append(
            f"No trace of rank {missing[0]} ({len(missing)} of {size} ranks lack one), "
            "so no slow rank can be named."
        )
    return matrix


def _open(paths: Sequence[Path]) -> dict[int, _trace.Reader]:
    readers: dict[int, _trace.Reader] = {}
    for reader in map(_trace.Reader, paths):
        header, first = reader.header, next(iter(readers.values()), reader)
        if (header.run, len(header.transports)) != (first.header.run, len(first.header.transports)):
            raise ValueError(f"{reader.path}: it is from another recording than {first.path}")
        if (other := readers.setdefault(header.rank, reader)) is not reader:
            raise ValueError(f"{reader.path}: rank {header.rank} is also in {other.path}")
    return readers


def _standard(curve: Sequence[tuple[int, int]]) -> Standard:
    # Bytes a nanosecond are GB/s.
    peak = max(size / time for size, time in curve)
    large = min(size for size, time in curve if size / time >= _NEAR_PEAK * peak)
    return Standard(peak, large / 1e6)


class _Merger:
    def __init__(
        self, readers: dict[int, _trace.Reader], size: int, probe: dict[str, list[tuple[int, int]]]
    ) -> None:
        self._readers = readers
        self._size = size
        self._standards = {name: _standard(curve) for name, curve in probe.items()}
        self._ops: dict[str, Links] = collections.defaultdict(Links)
        self._times = {rank: RankTimes(rank) for rank in sorted(readers)}
        self._iteration = 0
        self._counters: dict[int, BatchCounter] = collections.defaultdict(BatchCounter)
        self._unmatched: dict[tuple[int, int, int, int], _End] = {}
        self._has_times = False

    def add(self, entries: dict[int, _trace.Entry]) -> None:
        """Takes the next exchange of each rank whose trace has one."""
        # Ranks' waits can be compared only over the exchanges that all of them recorded.
        is_whole = len(entries) == self._size
        self._has_times |= is_whole
        # Ranks need not number their iterations alike: often only one calls next_step.
        iteration = max(entry.iteration for entry in entries.values())
        if iteration != self._iteration:
            self._iteration = iteration
            self._counters.clear()  # Iterations never return, so a past one's state can go.
        for rank, entry in entries.items():
            transports = self._readers[rank].header.transports
            counter = self._counters[rank]
            for peer, sent, stream, task, size, _, transit in entry.transfers:
                source, target = (rank, peer) if sent else (peer, rank)
                end = _End(rank, entry.op, (source, target, transports[peer]), size, transit)
                batch = counter.calculate_batch(stream, task, iteration)
                name = iteration, stream, task, batch
                if other := self._unmatched.pop(name, None):
                    self._match(end, other, is_whole)
                elif peer != rank and peer in entries:
                    self._unmatched[name] = end
                else:
                    self._count(end)
            if is_whole:
                times = self._times[rank]
                between = sum(row[5] for row in entry.transfers)
                times.wait_ms += (entry.first_wait_ns + between + entry.last_wait_ns) / 1e6
                times.first_wait_ms += entry.first_wait_ns / 1e6
                times.transit_ms += sum(row[6] for row in entry.transfers) / 1e6

    def finish(self) -> Matrix:
        for end in self._unmatched.values():
            self._count(end)
        ranks = list(self._times.values()) if self._has_times else []
        matrix = Matrix(dict(self._ops), self._standards, ranks)
        if self._unmatched:
            matrix.warnings.append(f"{len(self._unmatched):,} transfers were seen at one end only.")
        return matrix

    def _match(self, end: _End, other: _End, is_whole: bool) -> None:
        """Both ends' spans hold the whole movement, so what the longer has over is waiting."""
        if (end.op, end.link, end.size) != (other.op, other.link, other.size):
            raise ValueError(
                f"{self._readers[end.rank].path}: a transfer in {end.op!r} does not match its "
                f"other end in {self._readers[other.rank].path}"
            )
        shorter, longer = (end, other) if end.transit_ns < other.transit_ns else (other, end)
        self._count(shorter)
        if is_whole:
            excess = (longer.transit_ns - shorter.transit_ns) / 1e6
            self._times[longer.rank].transit_ms -= excess
            self._times[longer.rank].wait_ms += excess

    def _count(self, end: _End) -> None:
        size_mb, time_ms = end.size / 1e6, end.transit_ns / 1e6
        standard = self._standards.get(end.link[2])
        if standard and standard.large_packet_mb:
            is_large = size_mb > standard.large_packet_mb
            self._ops[end.op].add(end.link, size_mb, time_ms, 1, is_large)
        else:
            self._ops[end.op].add(end.link, size_mb, time_ms)
