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
from collections.abc import Iterable, Sequence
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
# The sender, its payload's size and its iteration.
_Header = tuple[int, int, int]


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
        self._peers = [(self.rank + offset) % self.size for offset in range(1, self.size)]
        self._headers = [bytearray(_NUMBERS.size + _LABEL_BYTES) for _ in range(self.size)]
        # Rounds are measured while every rank has one.
        self.recorder: pairwise.Recorder | None = None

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
            job.abort(f"exchange {op!r} failed")

    def leave(self) -> None:
        """Tells the others that this rank has exited, and waits until they all have."""
        if os.getpid() != self._process or self._mpi.Is_finalized():
            return
        arrivals, sends = self._announce(_EXITED, [0] * self.size, _NOT_RECORDING)
        for peer in self._completions("exit", arrivals, math.inf, may_sleep=True):
            self._read_header(peer, _EXITED)
        self.wait("exit", sends)
        self._mpi.Finalize()

    def _round(
        self, op: str, label: bytes, outgoing: Sequence[np.ndarray], capacity: int | None
    ) -> list[np.ndarray]:
        recorder = self.recorder
        iteration = _NOT_RECORDING if recorder is None else recorder.iteration
        arrivals, sends = self._announce(label, [len(data) for data in outgoing], iteration)
        arrived = self._completions(op, arrivals, runtime.current.settings.timeout, may_sleep=True)
        headers: Iterable[_Header] = (self._read_header(peer, label) for peer in arrived)
        if recorder is not None:
            start = time.perf_counter_ns()
            headers = list(headers)
            first_wait = time.perf_counter_ns() - start
            iterations = [iteration, *(theirs for _, _, theirs in headers)]
            if _NOT_RECORDING not in iterations:
                self.wait(op, sends)
                sizes = {peer: size for peer, size, _ in headers}
                incoming, transfers, last_wait = pairwise.move(self, op, outgoing, sizes)
                # The latest iteration is one that both ends of each transfer agree on.
                recorder.add(
                    pairwise.Exchange(op, max(iterations), first_wait, last_wait, transfers)
                )
                return incoming
        return self._move_at_once(op, outgoing, capacity, headers, sends)

    def _move_at_once(
        self,
        op: str,
        outgoing: Sequence[np.ndarray],
        capacity: int | None,
        headers: Iterable[_Header],
        requests: Requests,
    ) -> list[np.ndarray]:
        """Starts all that it can before it asks for a header, since that waits for the sender."""
        incoming = list(outgoing)
        for peer in self._peers:
            data = outgoing[peer]
            if capacity is not None:
                incoming[peer] = np.empty(capacity, np.uint8)
                requests += self.receive(peer, incoming[peer])
            requests += self.send(peer, data, len(data) if capacity is None else capacity)
        incoming[self.rank] = outgoing[self.rank].copy()

        for peer, size, _ in headers:
            if capacity is None:
                incoming[peer] = np.empty(size, np.uint8)
                requests += self.receive(peer, incoming[peer])
            else:
                incoming[peer] = incoming[peer][:size]
        self.wait(op, requests)
        return incoming

    def _announce(
        self, label: bytes, sizes: Sequence[int], iteration: int
    ) -> tuple[Requests, Requests]:
        """Starts to receive and to send the headers."""
        receive, send = self._communicator.Irecv, self._communicator.Isend
        arrivals, sends = [], []
        for peer in self._peers:
            header = _NUMBERS.pack(sizes[peer], iteration) + label
            arrivals.append((receive(self._headers[peer], peer, HEADER_TAG), peer))
            sends.append((send(header, peer, HEADER_TAG), peer))
        return arrivals, sends

    def _read_header(self, peer: int, label: bytes) -> _Header:
        header = self._headers[peer]
        if not header.startswith(label, _NUMBERS.size):
            theirs = _describe(peer, header[_NUMBERS.size :])
            job.abort(
                f"{_describe(self.rank, label)}, but {theirs}. "
                "All ranks must make the same exchanges in the same order"
            )
        size, iteration = _NUMBERS.unpack_from(header)
        return peer, size, iteration
