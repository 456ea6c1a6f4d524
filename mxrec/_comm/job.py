"""Joins the MPI job, checks its CPU binding, and ends the job when this rank cannot go on."""

import concurrent.futures
import contextlib
import ctypes
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from mxrec._base import runtime, stack
from mxrec._comm import launchers
from mxrec._comm.ranks import get_rank_id, get_rank_size


def join() -> Any:
    """Starts MPI together with the other ranks, and returns a communicator for mxrec alone."""
    try:
        import mpi4py
    except ImportError as error:
        raise ImportError(
            "Running under mpirun needs mpi4py. Install the extra `mpi`: pip install 'mxrec[mpi]'"
        ) from error
    # mpi4py holds the GIL while it starts MPI, and the deadline's thread needs it. ctypes does not.
    mpi4py.rc.initialize = False
    from mpi4py import MPI

    with _start_up_deadline():
        if not MPI.Is_initialized():
            level = ctypes.byref(ctypes.c_int())
            if ctypes.CDLL(MPI.__file__).MPI_Init_thread(None, None, MPI.THREAD_MULTIPLE, level):
                abort("MPI failed to start")
        communicator = MPI.COMM_WORLD.Dup()
    if communicator.Get_size() != get_rank_size():
        abort(
            f"{get_rank_size()} ranks were started, but {MPI.get_vendor()[0]}, which mpi4py has "
            f"loaded, finds {communicator.Get_size()}. Use that library's own mpirun, or name the "
            "launcher's library in MPI4PY_LIBMPI"
        )
    launchers.mark_as_rank()

    # Once glibc has freed a mapped block, of up to 32 MiB, it keeps smaller ones for reuse. Without
    # that, page faults in each new receive buffer made exchanges of 500 kB four times as slow.
    np.empty(31 * 2**20, np.uint8)

    print_traceback = sys.excepthook

    def end_job(*exception: Any) -> None:
        print_traceback(*exception)
        abort("an exception was not caught")

    sys.excepthook = end_job
    return communicator


def abort(cause: str) -> NoReturn:
    """Ends every rank. An exception would not do: it can be caught while the others wait."""
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    with contextlib.suppress(OSError, ValueError):
        sys.stderr.write(f"mxrec: rank {get_rank_id()} ends the job: {cause}.\n")
        sys.stderr.flush()
    # mpirun ends a job when a rank fails. Unlike MPI_Abort, this works during MPI's start too.
    os._exit(1)


def abort_overdue(op: str, missing: Iterable[int]) -> NoReturn:
    ranks = ", ".join(map(str, sorted(set(missing))))
    who = f"rank{'s' * (',' in ranks)} {ranks}" if ranks else "a rank"
    children = f" A rank's child that makes tables of its own needs {launchers.ALONE}=1."
    abort(
        f"it waited {runtime.current.settings.timeout:g} s for {who} in exchange {op!r}."
        f"{children * (op == 'start-up')} If that is no fault, raise `timeout` in mxrec.init()"
    )


@contextlib.contextmanager
def _start_up_deadline() -> Iterator[None]:
    """MPI's start waits for every rank without limit, and does not tell which is late.

    So ranks sign in at the folder that mpirun keeps for the job on each host.
    """
    rank, size = get_rank_id(), get_rank_size()
    folder = os.environ.get("PMIX_SERVER_TMPDIR")
    marks = []
    if folder and os.environ.get(launchers.current().local_size) == str(size):
        job = os.environ.get("PMIX_NAMESPACE", "")
        marks = [Path(folder, f"mxrec.{job}.{peer}") for peer in range(size)]
        try:
            marks[rank].touch()
        except OSError:
            marks = []

    missing = (peer for peer, mark in enumerate(marks) if not mark.exists())
    timeout = min(runtime.current.settings.timeout, threading.TIMEOUT_MAX)
    timer = threading.Timer(timeout, abort_overdue, ("start-up", missing))
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def warn_of_idle_cores(all_gather: Callable[[str, Any], list[Any]], rank: int) -> None:
    """Every rank calls it, and the first on each host warns."""
    host = socket.gethostname()
    ranks = all_gather("start-up", (host, sorted(os.sched_getaffinity(0))))
    here = {peer: cores for peer, (theirs, cores) in enumerate(ranks) if theirs == host}
    if rank != min(here):
        return
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        allowed = thread.submit(_unbind_thread).result()
    if idle := allowed.difference(*here.values()):
        stack.warn_user(
            f"The {len(here)} rank(s) on {host} are bound to {len(allowed) - len(idle)} of its "
            f"{len(allowed)} CPUs, and the others lie idle. To use them, pass "
            f"{launchers.current().unbinding}."
        )


def _unbind_thread() -> set[int]:
    """Returns all the CPUs that a container or a batch system lets this process have."""
    os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
    return os.sched_getaffinity(0)
