"""One round of messages between all ranks, from which every collective is made.

In a round each rank sends each other rank a header, and then its payload. The header says what
the sender is doing, so ranks that are out of step find out at once. Only point-to-point calls are
used, because MPI's own collectives can neither time out nor tell which rank is missing.
"""

import contextlib
import dataclasses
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

from mxrec._base import runtime
from mxrec._comm import job, pairwise
from mxrec._comm.point_to_point import HEADER_TAG, PointToPoint, Requests

# A header is the payload's size, the iteration being recorded, and a label that ends in a zero.
_NUMBERS = struct.Struct("<Qq")
_NOT_RECORDING = -1
_LABEL_BYTES = 1024
_EXITED = b"\0"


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


class Channel(PointToPoint):
    """Rounds, over this rank's connection to the others."""

    def __init__(self, communicator: Any) -> None:
        super().__init__(communicator)
        self._process = os.getpid()
        # Starting from the next rank keeps all from sending to rank 0 first.
        self.peers = [(self.rank + offset) % self.size for offset in range(1, self.size)]
        self._headers = [bytearray(_NUMBERS.size + _LABEL_BYTES) for _ in range(self.size)]
        # Rounds are measured while every rank has one.
        self.recorder: pairwise.Recorder | None = None

    def start(self, op: str, detail: str, outgoing: Sequence[np.ndarray]) -> "Round":
        """Starts to send `outgoing[r]` to each rank r, and waits for the size of what each sends.

        All ranks must give the same `op` and `detail`, or the job ends. The next round may start
        once this one's `receive` has been called.
        """
        label, recorder = _label(op, detail), self.recorder
        iteration = _NOT_RECORDING if recorder is None else recorder.iteration
        sizes, iterations = list(map(len, outgoing)), [iteration] * self.size
        arrivals, requests = self._announce(label, sizes, iteration)
        if recorder is None:
            requests += self.send_each(outgoing)
        start, timeout = time.perf_counter_ns(), runtime.current.settings.timeout
        for peer in self._completions(op, arrivals, timeout, may_sleep=True):
            sizes[peer], iterations[peer] = self._read_header(peer, label)
        if recorder is not None and _NOT_RECORDING not in iterations:
            first_wait = time.perf_counter_ns() - start
            self.wait(op, requests)
            # The latest iteration is one that both ends of each transfer agree on.
            return _MeasuredRound(
                self, op, outgoing, sizes, [], recorder, max(iterations), first_wait
            )
        if recorder is not None:
            requests += self.send_each(outgoing)
        return Round(self, op, outgoing, sizes, requests)

    def round(self, op: str, detail: str, outgoing: Sequence[np.ndarray]) -> list[np.ndarray]:
        """A whole round. It returns new arrays of what each rank sent here."""
        with ending_job_on_failure(op):
            started = self.start(op, detail, outgoing)
            incoming = [np.empty(size, np.uint8) for size in started.sizes]
            started.receive(incoming)
            started.wait()
        return incoming

    def send_each(self, outgoing: Sequence[np.ndarray]) -> Requests:
        return [request for peer in self.peers for request in self.send(peer, outgoing[peer])]

    def leave(self) -> None:
        """Tells the others that this rank has exited, and waits until they all have."""
        if os.getpid() != self._process or self._mpi.Is_finalized():
            return
        arrivals, sends = self._announce(_EXITED, [0] * self.size, _NOT_RECORDING)
        for peer in self._completions("exit", arrivals, math.inf, may_sleep=True):
            self._read_header(peer, _EXITED)
        self.wait("exit", sends)
        self._mpi.Finalize()

    def _announce(
        self, label: bytes, sizes: Sequence[int], iteration: int
    ) -> tuple[Requests, Requests]:
        """Starts to receive and to send the headers."""
        receive, send = self._communicator.Irecv, self._communicator.Isend
        arrivals, sends = [], []
        for peer in self.peers:
            header = _NUMBERS.pack(sizes[peer], iteration) + label
            arrivals.append((receive(self._headers[peer], peer, HEADER_TAG), peer))
            sends.append((send(header, peer, HEADER_TAG), peer))
        return arrivals, sends

    def _read_header(self, peer: int, label: bytes) -> tuple[int, int]:
        """The size of the payload, and the iteration."""
        header = self._headers[peer]
        if not header.startswith(label, _NUMBERS.size):
            theirs = _describe(peer, header[_NUMBERS.size :])
            job.abort(
                f"{_describe(self.rank, label)}, but {theirs}. "
                "All ranks must make the same exchanges in the same order"
            )
        size, iteration = _NUMBERS.unpack_from(header)
        return size, iteration


@dataclasses.dataclass
class Round:
    """One that has started. Its buffers belong to MPI until `wait` returns."""

    channel: Channel
    op: str
    outgoing: Sequence[np.ndarray]
    sizes: list[int]  # of each rank's payload to this one
    requests: Requests

    def receive(self, incoming: Sequence[np.ndarray]) -> None:
        """Starts to fill buffers of those sizes."""
        for peer in self.channel.peers:
            self.requests += self.channel.receive(peer, incoming[peer])
        incoming[self.channel.rank][:] = self.outgoing[self.channel.rank]

    def wait(self) -> None:
        self.channel.wait(self.op, self.requests)


@dataclasses.dataclass
class _MeasuredRound(Round):
    recorder: pairwise.Recorder
    iteration: int
    first_wait: int

    def receive(self, incoming: Sequence[np.ndarray]) -> None:
        transfers, last_wait = pairwise.move(self.channel, self.op, self.outgoing, incoming)
        self.recorder.add(
            pairwise.Exchange(self.op, self.iteration, self.first_wait, last_wait, transfers)
        )


@contextlib.contextmanager
def ending_job_on_failure(op: str) -> Iterator[None]:
    """Requests may be in flight, so no later round could be trusted."""
    try:
        yield
    except BaseException:
        traceback.print_exc()
        job.abort(f"exchange {op!r} failed")
