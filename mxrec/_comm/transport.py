"""The functions through which the C++ ops reach other ranks. See cc/ops/job_transport.h."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from mxrec._comm import job
from mxrec._comm.channel import Round, ending_job_on_failure
from mxrec._comm.world import ALL_TO_ALL, World

DENSE_OP = "dense all-reduce"


class _Message(ctypes.Structure):
    _fields_ = (("address", ctypes.c_size_t), ("size", ctypes.c_int64))


_MESSAGES = ctypes.POINTER(_Message)
_ARGUMENTS = {
    "start": (ctypes.c_char_p, _MESSAGES, ctypes.POINTER(ctypes.c_int64)),
    "receive": (_MESSAGES,),
    "finish": (),
    "sum": (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int64, ctypes.c_int32),
    "abort": (ctypes.c_char_p,),
}


class _Calls(ctypes.Structure):
    _fields_ = (
        ("rank", ctypes.c_int32),
        ("ranks", ctypes.c_int32),
        *((name, ctypes.CFUNCTYPE(None, *types)) for name, types in _ARGUMENTS.items()),
    )


class Transport:
    """Lends MPI the ops' own buffers. `calls` works for as long as this object lives."""

    def __init__(self, world: World) -> None:
        from mpi4py import MPI

        self._world = world
        self._memory_at: Any = MPI.buffer.fromaddress
        self._op = ""
        self._round: Round
        functions = (
            ctypes.CFUNCTYPE(None, *types)(self._guarded(getattr(self, f"_{name}")))
            for name, types in _ARGUMENTS.items()
        )
        self.calls = _Calls(world.rank, world.size, *functions)

    def _guarded(self, function: Callable[..., None]) -> Callable[..., None]:
        """ctypes would print an exception, and let the op go on."""

        def call(*arguments: Any) -> None:
            with ending_job_on_failure(self._op):
                function(*arguments)

        return call

    def _bytes(self, address: int, size: int) -> np.ndarray:
        return np.frombuffer(self._memory_at(address, size) if size else bytearray(), np.uint8)

    def _buffers(self, messages: Any) -> list[np.ndarray]:
        """This rank's own message stays where it is."""
        return [
            self._bytes(message.address, 0 if rank == self._world.rank else message.size)
            for rank, message in enumerate(messages[: self._world.size])
        ]

    def _start(self, op: bytes, outgoing: Any, sizes: Any) -> None:
        self._op = op.decode(errors="replace")
        self._round = self._world.channel.start(self._op, ALL_TO_ALL, self._buffers(outgoing))
        for rank, size in enumerate(self._round.sizes):
            sizes[rank] = size

    def _receive(self, incoming: Any) -> None:
        self._round.receive(self._buffers(incoming))

    def _finish(self) -> None:
        self._round.wait()

    def _sum(self, own: int, total: int, count: int, item_bytes: int) -> None:
        term, out = (
            self._bytes(at, count * item_bytes).view(f"f{item_bytes}") for at in (own, total)
        )
        out[:] = self._world.all_reduce(DENSE_OP, term)

    def _abort(self, cause: bytes) -> None:
        job.abort(cause.decode(errors="replace"))
