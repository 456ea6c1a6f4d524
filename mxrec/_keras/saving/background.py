"""Has a save written in this thread or beside it, and tells all ranks how it went.

The ranks' collectives must come in one order, so only the thread that trains makes any. The writer
needs none, so a save is committed even if no further batch comes.
"""

import contextlib
import os
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from typing import Protocol

from mxrec._comm import together

OP = "save_checkpoint"


class Work(Protocol):
    stop: threading.Event  # once it is set, `write` may raise CancelledError

    def write(self) -> None:
        """Sets `stop` as soon as it fails, though it may then have to wait for other ranks."""

    def close(self, has_succeeded: bool) -> None:
        """Comes last. It is told whether `write` is known to have returned on every rank."""


def run(work: Work) -> None:
    _conclude(work, work.write)


def _conclude(work: Work, outcome: Callable[[], None]) -> None:
    def unless_stopped() -> None:
        """A rank that was stopped leaves it to the one that failed to name the cause."""
        with contextlib.suppress(CancelledError):
            outcome()

    has_succeeded = False
    try:
        together.on_every_rank(OP, unless_stopped)
        has_succeeded = True
    finally:
        work.close(has_succeeded)


class _Job:
    def __init__(self, work: Work) -> None:
        writer = ThreadPoolExecutor(1, "mxrec-checkpoint")
        self.work, self.writing = work, writer.submit(work.write)
        writer.shutdown(wait=False)


class _Current(threading.local):
    job: _Job | None = None


# A thread has one save under way at most, since each of its saves and restores finishes that first.
_current = _Current()
os.register_at_fork(after_in_child=lambda: setattr(_current, "job", None))


def start(work: Work) -> None:
    """Writes in this thread only if the ranks' writers could not talk beside it."""
    if not together.allows_threads():
        return run(work)
    try:
        _current.job = _Job(work)
    except BaseException:
        work.close(has_succeeded=False)
        raise


def advance() -> bool:
    """Returns whether this thread's save is over, or raises its error. Every rank must call it."""
    if (job := _current.job) is None:
        return True
    states = together.all_gather(OP, [job.writing.done(), job.work.stop.is_set()])
    if any(has_failed for _, has_failed in states):
        job.work.stop.set()
    elif not all(is_done for is_done, _ in states):
        return False
    finish()
    return True


def finish() -> None:
    """Waits for this thread's save, or raises its error. Every rank must call it."""
    if (job := _current.job) is not None:
        wait([job.writing])  # An interrupt leaves the save under way.
        _current.job = None
        _conclude(job.work, job.writing.result)


def leave() -> None:
    """Waits for this thread's save when training has raised an error, perhaps on this rank alone.

    An interrupt stops the save.
    """
    job, _current.job = _current.job, None
    if job is None:
        return
    try:
        failure = job.writing.exception()
    finally:
        job.work.stop.set()
        wait([job.writing])
        job.work.close(has_succeeded=False)
    if failure is not None and not isinstance(failure, CancelledError):
        warnings.warn(f"The checkpoint that was being written has failed: {failure}", stacklevel=2)
