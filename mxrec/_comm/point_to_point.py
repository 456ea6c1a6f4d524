"""Messages to single ranks, and waits for them that time out."""

import json
import os
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from mxrec._base import runtime
from mxrec._comm import job

HEADER_TAG, _PAYLOAD_TAG, _SIGNAL_TAG, _REPORT_TAG = range(4)
# MPI counts in 32 bits.
_CHUNK_BYTES = 2**30
# Waits shorter than this poll; a sleep would add about 60 microseconds to them.
_POLL_SECONDS = 5e-4
_LONGEST_NAP_SECONDS = 2e-3
# Yielding to a busy process gives it a whole time slice, while a sleeper gets its core back on
# waking. So for a while after one long yield, polls are spaced by the shortest sleep instead.
_LONG_YIELD_SECONDS = 1e-3
_CROWDED_SECONDS = 0.1
_SPIN_SECONDS = 1e-4

# Requests in flight, each with the rank at its other end.
Requests = list[tuple[Any, int]]


class PointToPoint:
    """This rank's connection to the others. One thread at a time may use it, and one `report`."""

    def __init__(self, communicator: Any) -> None:
        from mpi4py import MPI

        self._mpi = MPI
        self._communicator = communicator
        self.rank: int = communicator.Get_rank()
        self.size: int = communicator.Get_size()
        self.bytes_sent = 0
        self._crowded_until = 0.0

    def send(self, peer: int, data: np.ndarray) -> Requests:
        self.bytes_sent += len(data)
        return [
            (self._communicator.Isend(data[at : at + _CHUNK_BYTES], peer, _PAYLOAD_TAG), peer)
            for at in range(0, len(data), _CHUNK_BYTES)
        ]

    def receive(self, peer: int, buffer: np.ndarray) -> Requests:
        return [
            (self._communicator.Irecv(buffer[at : at + _CHUNK_BYTES], peer, _PAYLOAD_TAG), peer)
            for at in range(0, len(buffer), _CHUNK_BYTES)
        ]

    def signal(self, peer: int) -> Requests:
        """Starts an empty message."""
        return [(self._communicator.Isend(b"", peer, _SIGNAL_TAG), peer)]

    def expect_signal(self, peer: int) -> Requests:
        return [(self._communicator.Irecv(bytearray(), peer, _SIGNAL_TAG), peer)]

    def allows_threads(self) -> bool:
        return self._mpi.Query_thread() == self._mpi.THREAD_MULTIPLE

    def report(self, op: str, value: Any) -> list[Any]:
        """Sends a value to rank 0, where it returns those of all ranks."""
        if self.rank > 0:
            text = np.frombuffer(json.dumps(value).encode(), np.uint8)
            parts = np.array([len(text)]), text
            sends = [(self._communicator.Isend(part, 0, _REPORT_TAG), 0) for part in parts]
            self.wait(op, sends, may_sleep=True)
            return [value]
        sizes = np.zeros((self.size - 1, 1), np.int64)
        self._receive_reports(op, list(sizes))
        texts = [np.empty(size, np.uint8) for size in sizes]
        self._receive_reports(op, texts)
        return [value, *(json.loads(text.tobytes()) for text in texts)]

    def _receive_reports(self, op: str, buffers: list[np.ndarray]) -> None:
        receive = self._communicator.Irecv
        requests = [
            (receive(part, peer, _REPORT_TAG), peer) for peer, part in enumerate(buffers, 1)
        ]
        self.wait(op, requests, may_sleep=True)

    def wait(self, op: str, requests: Requests, *, may_sleep: bool = False) -> None:
        """Completes the requests. A wait for payload takes no naps, as polling moves the data."""
        for _ in self._completions(op, requests, runtime.current.settings.timeout, may_sleep):
            pass

    def _completions(
        self, op: str, requests: Requests, timeout: float, may_sleep: bool
    ) -> Iterator[int]:
        """Yields the peer of each request as it completes."""
        handles = [handle for handle, _ in requests]
        left = len(handles)
        test = self._mpi.Request.Testsome
        start = time.monotonic()
        while left:
            if done := test(handles):
                left -= len(done)
                for index in done:
                    yield requests[index][1]
                continue
            now = time.monotonic()
            waited = now - start
            if waited > timeout:
                job.abort_overdue(op, (peer for handle, peer in requests if handle))
            if may_sleep and waited > _POLL_SECONDS:
                time.sleep(min(waited / 100, _LONGEST_NAP_SECONDS))
            elif now >= self._crowded_until:
                os.sched_yield()
                if time.monotonic() - now > _LONG_YIELD_SECONDS:
                    self._crowded_until = now + _CROWDED_SECONDS
            elif waited > _SPIN_SECONDS:
                time.sleep(1e-6)
