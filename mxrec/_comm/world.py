"""The ranks of a job, and the collectives between them.

Every rank must call the same collectives in the same order, one at a time, from any thread. `op`
names the call in errors and traces. A collective that cannot finish ends the job with the cause.
"""

import atexit
import json
import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from mxrec._comm import job, launchers
from mxrec._comm.channel import Channel

ALL_TO_ALL = "all-to-all"
_NOTHING = np.empty(0, np.uint8)
# Up to this many bytes sent, an all-reduce saves a round by sending everyone the whole array.
_ONE_ROUND_BYTES = 2**15


class World:
    """This rank's view of the job. No result shares memory with an argument or another result."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.rank = channel.rank
        self.size = channel.size

    @property
    def bytes_sent(self) -> int:
        """The payload sent to other ranks so far."""
        return self.channel.bytes_sent

    def all_to_all(self, op: str, outgoing: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Sends `outgoing[r]` to rank r, and returns what each rank sent here, 8-byte aligned.

        Args:
            outgoing: One contiguous 1-D uint8 array for each rank, this one included.
        """
        if len(outgoing) != self.size:
            raise ValueError(f"{op!r} needs {self.size} messages. Received: {len(outgoing)}")
        for data in outgoing:
            if data.dtype != np.uint8 or data.ndim != 1 or not data.flags.c_contiguous:
                raise ValueError(
                    f"{op!r} needs contiguous 1-D uint8 arrays. "
                    f"Received: {data.dtype} of shape {data.shape} and strides {data.strides}"
                )
        return self.channel.round(op, ALL_TO_ALL, outgoing)

    def all_reduce(self, op: str, array: np.ndarray) -> np.ndarray:
        """The sum over ranks, with the same bits on each. Shapes and dtypes must agree."""
        flat = np.ravel(array)
        detail = f"all-reduce of {flat.dtype.type.__name__} {array.shape}"
        if self.size == 2 or flat.nbytes * (self.size - 1) <= _ONE_ROUND_BYTES:
            return _add(self._swap(op, detail, [flat] * self.size)).reshape(array.shape)
        # Each rank adds up one slice and shares it, which sends as much as a ring does.
        total = _add(self._swap(op, detail, np.array_split(flat, self.size)))
        return np.concatenate(self._swap(op, detail, [total] * self.size)).reshape(array.shape)

    def all_gather(self, op: str, value: Any) -> list[Any]:
        """Every rank's value, in rank order, as JSON carries it."""
        text = np.frombuffer(json.dumps(value).encode(), np.uint8)
        parts = self._swap(op, "all-gather", [text] * self.size)
        return [json.loads(part.tobytes()) for part in parts]

    def broadcast(self, op: str, array: np.ndarray) -> np.ndarray:
        """Rank 0's array. Shapes and dtypes must agree."""
        data = np.ravel(array).view(np.uint8) if self.rank == 0 else _NOTHING
        detail = f"broadcast of {array.dtype.type.__name__} {array.shape}"
        incoming = self.channel.round(op, detail, [data] * self.size)
        return incoming[0].view(array.dtype).reshape(array.shape)

    def _swap(self, op: str, detail: str, parts: Sequence[np.ndarray]) -> list[np.ndarray]:
        """A round of 1-D arrays of one dtype, in which this rank's own part is not copied."""
        own = parts[self.rank]
        outgoing = [part.view(np.uint8) for part in parts]
        outgoing[self.rank] = _NOTHING
        incoming = [data.view(own.dtype) for data in self.channel.round(op, detail, outgoing)]
        incoming[self.rank] = own
        return incoming


def _add(terms: Sequence[np.ndarray]) -> np.ndarray:
    """Adds in rank order. An overflow is for the caller to find, as under loss scaling."""
    with np.errstate(over="ignore", invalid="ignore"):
        total = terms[0] + terms[1]
        for term in terms[2:]:
            total += term
    return total


_world: World | None = None
_joining = threading.Lock()


def current_world() -> World | None:
    """The job, or None unless a launcher started this process as one of several ranks.

    In a job the first call waits for that of every other rank. From then on, an uncaught exception
    ends the whole job, and a rank that exits stays until all have.

    Raises:
        RuntimeError: If this process is one of several, and has no way to the others.
    """
    global _world
    if _world is None and launchers.must_join():
        with _joining:
            if _world is None:
                channel = Channel(job.join())
                atexit.register(channel.leave)
                os.register_at_fork(after_in_child=_forget_world)
                _world = World(channel)
                job.warn_of_idle_cores(_world.all_gather, _world.rank)
    return _world


def _forget_world() -> None:
    global _world
    _world = None


def joined_world() -> World:
    """The job, for what was made in one."""
    if (world := current_world()) is None:
        raise RuntimeError(
            "A forked process cannot use its parent's sharded tables. Create its own in it."
        )
    return world
