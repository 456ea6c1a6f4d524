"""One round of messages between all ranks, from which every collective is made.

In a round each rank sends each other rank a header, and then its payload. The header says what
the sender is doing, so ranks that are out of step find out at once. Only point-to-point calls are
used, because MPI's own collectives can neither time out nor tell which rank is missing.
"""

import functools
import hashlib
import math
import os
import struct
import time
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mxrec import _runtime
from mxrec.distributed import _job

_HEADER_TAG, _PAYLOAD_TAG = range(2)
# MPI counts in 32 bits.
_CHUNK_BYTES = 2**30
# A header is the payload's size, then a label that ends in a zero byte.
_SIZE = struct.Struct("<Q")
_LABEL_BYTES = 1024
_EXITED = b"\0"
# Waits shorter than this poll; a sleep would add about 60 microseconds to them.
_POLL_SECONDS = 5e-4
_LONGEST_NAP_SECONDS = 2e-3

# Requests in flight, each with the rank at its other end.
Pending = list[tuple[Any, int]]


@functools.lru_cache(maxsize=1024)
def _label(op: str, detail: str) -> bytes:
    text = f"{op!r} ({detail})".encode()
    if len(text) >= _LABEL_BYTES:
        digest = hashlib.sha256(text).hexdigest()[:16].encode()
        text = text[: _LABEL_BYTES - 32] + b"... " + digest
    return text + b"\0"


def _describe(rank: int, label: bytes | bytearray) -> str:
    text = label.partition(b"\0")[0].decode(errors="replace")
    return f"rank {rank} is in exchange {text}" if text else f"rank {rank} has exited"


class Channel:
    """This rank's connection to the others. One thread at a time may use it."""

    def __init__(self, communicator: Any) -> None:
        from mpi4py import MPI

        self._mpi = MPI
        self._communicator = communicator
        self._process = os.getpid()
        self.rank: int = communicator.Get_rank()
        self.size: int = communicator.Get_size()
        # Starting from the next rank keeps all from sending to rank 0 first.
        self._peers = [(self.rank + offset) % self.size for offset in range(1, self.size)]
        self._headers = [bytearray(_SIZE.size + _LABEL_BYTES) for _ in range(self.size)]
        self.bytes_sent = 0

    def round(
        self, op: str, detail: str, outgoing: Sequence[np.ndarray], capacity: int | None = None
    ) -> list[np.ndarray]:
        """Sends `outgoing[r]` to each rank r, and returns new arrays of what each sent here.

        All ranks must give the same `op` and `detail`, or the job ends.
        """
        try:
            return self._round(op, _label(op, detail), outgoing, capacity)
        except BaseException:
            # Requests are in flight, so no later round could be trusted.
            traceback.print_exc()
            _job.abort(f"exchange {op!r} failed")

    def leave(self) -> None:
        """Tells the others that this rank has exited, and waits until they all have."""
        if os.getpid() != self._process or self._mpi.Is_finalized():
            return
        arrivals, sends = self._announce(_EXITED, [0] * self.size)
        for peer in self._completions("exit", arrivals, math.inf, may_sleep=True):
            self._read_header(peer, _EXITED)
        self.wait("exit", sends)
        self._mpi.Finalize()

    def send(self, peer: int, data: np.ndarray, room: int) -> Pending:
        """Starts a payload to a rank that receives it into a buffer of `room` bytes."""
        self.bytes_sent += len(data)
        return [
            (self._communicator.Isend(data[at : at + _CHUNK_BYTES], peer, _PAYLOAD_TAG), peer)
            for at in range(0, room, _CHUNK_BYTES)
        ]

    def receive(self, peer: int, buffer: np.ndarray) -> Pending:
        return [
            (self._communicator.Irecv(buffer[at : at + _CHUNK_BYTES], peer, _PAYLOAD_TAG), peer)
            for at in range(0, len(buffer), _CHUNK_BYTES)
        ]

    def wait(self, op: str, pending: Pending) -> None:
        """Waits for ranks that have arrived. It never sleeps, since polling moves the data."""
        for _ in self._completions(op, pending, _runtime.current.settings.timeout, may_sleep=False):
            pass

    def _round(
        self, op: str, label: bytes, outgoing: Sequence[np.ndarray], capacity: int | None
    ) -> list[np.ndarray]:
        incoming = list(outgoing)
        arrivals, pending = self._announce(label, [len(data) for data in outgoing])
        for peer in self._peers:
            data = outgoing[peer]
            if capacity is not None:
                incoming[peer] = np.empty(capacity, np.uint8)
                pending += self.receive(peer, incoming[peer])
            pending += self.send(peer, data, len(data) if capacity is None else capacity)
        incoming[self.rank] = outgoing[self.rank].copy()

        timeout = _runtime.current.settings.timeout
        for peer in self._completions(op, arrivals, timeout, may_sleep=True):
            size = self._read_header(peer, label)
            if capacity is None:
                incoming[peer] = np.empty(size, np.uint8)
                pending += self.receive(peer, incoming[peer])
            else:
                incoming[peer] = incoming[peer][:size]
        self.wait(op, pending)
        return incoming

    def _announce(self, label: bytes, sizes: Sequence[int]) -> tuple[Pending, Pending]:
        """Starts to receive and to send the headers."""
        receive, send = self._communicator.Irecv, self._communicator.Isend
        return (
            [(receive(self._headers[p], p, _HEADER_TAG), p) for p in self._peers],
            [(send(_SIZE.pack(sizes[p]) + label, p, _HEADER_TAG), p) for p in self._peers],
        )

    def _read_header(self, peer: int, label: bytes) -> int:
        header = self._headers[peer]
        if not header.startswith(label, _SIZE.size):
            theirs = _describe(peer, header[_SIZE.size :])
            _job.abort(
                f"{_describe(self.rank, label)}, but {theirs}. "
                "All ranks must make the same exchanges in the same order"
            )
        return _SIZE.unpack_from(header)[0]

    def _completions(
        self, op: str, pending: Pending, timeout: float, may_sleep: bool
    ) -> Iterator[int]:
        """Yields the peer of each request as it completes."""
        requests = [request for request, _ in pending]
        left = len(requests)
        test = self._mpi.Request.Testsome
        start = time.monotonic()
        while left:
            if done := test(requests):
                left -= len(done)
                for index in done:
                    yield pending[index][1]
                continue
            waited = time.monotonic() - start
            if waited > timeout:
                _job.abort_overdue(op, (peer for request, peer in pending if request))
            if may_sleep and waited > _POLL_SECONDS:
                time.sleep(min(waited / 100, _LONGEST_NAP_SECONDS))
            else:
                os.sched_yield()
