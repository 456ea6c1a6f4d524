"""Runs the stages of a save on all ranks, in this thread or beside it.

The ranks' collectives must come in one order, so only the thread that trains makes any. It hands
each stage to a writer thread, and tells the other ranks after each batch how far that has come.
"""

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from typing import Any, Protocol

from mxrec._comm import together

OP = "save_checkpoint"

# It takes every rank's result of the stage before. JSON must be able to carry its own.
Stage = Callable[[Any], Any]


class Work(Protocol):
    stop: threading.Event  # once it is set, a stage may raise CancelledError

    @property
    def stages(self) -> Sequence[Stage]: ...

    def close(self, error: BaseException | None) -> None:
        """Comes last, with any error that all ranks have met. It may raise a clearer one."""


def run(work: Work) -> None:
    """Runs all stages in this thread."""
    results = None
    try:
        for stage in work.stages:
            results = _gathered(functools.partial(stage, results))
    except BaseException as error:
        work.close(error)
        raise
    work.close(None)


def _gathered(result_of: Callable[[], Any]) -> list[Any]:
    return together.all_gather(OP, together.on_every_rank(OP, result_of))


class _Job:
    def __init__(self, work: Work) -> None:
        self._work, self._writer = work, ThreadPoolExecutor(1, "mxrec-checkpoint")
        # With no other rank to hear from, the writer goes through all stages by itself.
        self._is_alone = together.rank_and_size()[1] == 1
        self._stages = [lambda _: run(work)] if self._is_alone else list(work.stages)
        self._running: Future[Any] = self._writer.submit(self._stages.pop(0), None)

    def advance(self) -> bool:
        """Starts the next stage if all ranks have ended this one. Returns whether all is done."""
        is_done = self._running.done()
        has_failed = is_done and self._running.exception() is not None
        states = together.all_gather(OP, [is_done, has_failed])
        if any(failed for _, failed in states):
            self._work.stop.set()
        elif not all(done for done, _ in states):
            return False
        results = _gathered(self._result)
        if not self._stages:
            return True
        self._running = self._writer.submit(self._stages.pop(0), results)
        return False

    def _result(self) -> Any:
        """A stage that was stopped leaves it to the rank that failed to name the cause."""
        with contextlib.suppress(CancelledError):
            return self._running.result()

    def wait_for_stage(self) -> None:
        wait([self._running])

    def close(self, error: BaseException | None) -> None:
        self._work.stop.set()
        self._writer.shutdown()
        if not self._is_alone:
            self._work.close(error)


class _Current(threading.local):
    job: _Job | None = None


# A thread has one save under way at most, since each of its saves and restores finishes that first.
_current = _Current()
os.register_at_fork(after_in_child=lambda: setattr(_current, "job", None))


def start(work: Work) -> None:
    try:
        _current.job = _Job(work)
    except BaseException as error:
        work.close(error)
        raise


def advance(waits: bool = False) -> bool:
    """Returns whether this thread's save is over, or raises its error. Every rank must call it."""
    if (job := _current.job) is None:
        return True
    try:
        if waits:
            job.wait_for_stage()
        if not job.advance():
            return False
    except BaseException as error:
        _abandon(error)
        raise
    _current.job = None
    job.close(None)
    return True


def finish() -> None:
    """Waits for this thread's save, or raises its error. Every rank must call it."""
    while not advance(waits=True):
        pass


def leave() -> None:
    """Settles this thread's save when training has raised an error, perhaps on this rank alone."""
    if together.rank_and_size()[1] > 1:
        _abandon(None)  # Its folder stays, as after a crash, since other ranks may still write.
        return
    try:
        finish()
    except Exception as failure:
        warnings.warn(f"The checkpoint that was being written has failed: {failure}", stacklevel=2)


def _abandon(error: BaseException | None) -> None:
    """Stops this thread's save, with no word to the other ranks."""
    job, _current.job = _current.job, None
    if job is not None:
        job.close(error)
