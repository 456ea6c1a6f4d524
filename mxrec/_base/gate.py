"""Keeps a restore from changing a model while another thread is in the middle of a call of it.

It is a readers-writer lock on sets of parts, such as variables and tables, each given by its `id`.
While no restore is waiting, a call takes no lock and does not work out which parts it uses.

A restore holds new calls back while the running ones end. A running call may be a long one, or may
wait for a call in a third thread. So the restore soon lets calls pass again, waits for the slow
ones, and tries once more with twice the patience.
"""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Set

from mxrec import errors

MOST_WAIT_SECONDS = 600.0
_FIRST_PATIENCE_SECONDS = 0.02

_changed = threading.Condition()
_calls: dict["Call", None] = {}
# For each restore: its thread, its parts, and whether it holds new calls back.
_restores: dict[object, tuple[int, Set[int], bool]] = {}


class Call:
    """A context in which no other thread restores the parts that `find_parts` returns."""

    def __init__(self, find_parts: Callable[[], Set[int]]) -> None:
        self._find_parts, self.thread = find_parts, threading.get_ident()

    @functools.cached_property
    def parts(self) -> Set[int]:
        return self._find_parts()

    def __enter__(self) -> None:
        # Each side shows itself and then looks for the other, so at least one of them sees it.
        _calls[self] = None
        if _restores:
            with _changed:
                del _calls[self]
                _changed.notify_all()
                _changed.wait_for(self._may_start)
                _calls[self] = None

    def __exit__(self, *_: object) -> None:
        del _calls[self]
        if _restores:
            with _changed:
                _changed.notify_all()

    def _may_start(self) -> bool:
        """A call inside one that the restore waits for must go on."""
        return all(
            not holds_back
            or thread == self.thread
            or parts.isdisjoint(self.parts)
            or any(call.thread == self.thread for call in _calls_of(parts))
            for thread, parts, holds_back in _restores.values()
        )


def _calls_of(parts: Set[int]) -> set[Call]:
    return {call for call in _calls.copy() if not parts.isdisjoint(call.parts)}


@contextlib.contextmanager
def changing(name: str, parts: Set[int]) -> Iterator[None]:
    """Runs its block while no other thread is in a call that uses any of these parts."""
    key, thread = object(), threading.get_ident()
    patience, deadline = _FIRST_PATIENCE_SECONDS, time.monotonic() + MOST_WAIT_SECONDS

    def running() -> set[Call]:
        return {call for call in _calls_of(parts) if call.thread != thread}

    def is_alone() -> bool:
        others = (other for each, other in _restores.items() if each is not key)
        return all(parts.isdisjoint(theirs) for _, theirs, _ in others)

    def wait_for(condition: Callable[[], bool]) -> None:
        if not _changed.wait_for(condition, deadline - time.monotonic()):
            message = (
                f"Another thread has been in a call of '{name}' for {MOST_WAIT_SECONDS:g} seconds, "
                "and would see parts of two steps. Nothing was restored. Try again after that call."
            )
            raise errors.FailedPreconditionError(None, None, message)

    def outwait(slow: set[Call]) -> None:
        _restores[key] = thread, parts, False
        _changed.notify_all()
        wait_for(lambda: slow.isdisjoint(_calls.copy()))

    try:
        with _changed:
            wait_for(is_alone)
            while True:
                _restores[key] = thread, parts, True
                if _changed.wait_for(lambda: not running(), patience):
                    break
                outwait(running())
                patience *= 2
        yield
    finally:
        with _changed:
            _restores.pop(key, None)
            _changed.notify_all()
