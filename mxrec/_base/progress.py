"""A progress bar on a terminal, for work that turns out to take long."""

import contextlib
import contextvars
import sys
import time
from collections.abc import Iterator
from typing import Any

from mxrec._base.runtime import set_to

# Work that ends sooner shows nothing.
QUIET_SECONDS = 0.5
_SECONDS_BETWEEN_DRAWINGS = 0.1


class _Bar:
    def __init__(self, title: str, unit: str, end: contextlib.ExitStack) -> None:
        self.unit, self.total, self._done = unit, 0, 0
        self._title, self._end = title, end
        self._next_drawing = time.monotonic() + QUIET_SECONDS
        self._display: Any = None

    def advance(self, amount: int) -> None:
        self._done += amount
        if (now := time.monotonic()) < self._next_drawing:
            return
        self._next_drawing = now + _SECONDS_BETWEEN_DRAWINGS
        if self._display is None:
            from rich.console import Console
            from rich.progress import Progress

            display = Progress(
                console=Console(stderr=True),
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._display = self._end.enter_context(display)
            self._task = display.add_task(self._title)
        total = max(self.total, self._done)
        self._display.update(self._task, completed=self._done, total=total, refresh=True)


_current: contextvars.ContextVar[_Bar | None] = contextvars.ContextVar("progress", default=None)


@contextlib.contextmanager
def shown(title: str, unit: str) -> Iterator[None]:
    """Shows the work that the block counts in this unit, if standard error is a terminal."""
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    with contextlib.ExitStack() as end:
        bar = _Bar(title, unit, end) if is_terminal else None
        with set_to(_current, bar):
            yield


def expect(amount: int, unit: str) -> None:
    if (bar := _current.get()) and bar.unit == unit:
        bar.total += amount


def advance(amount: int, unit: str) -> None:
    if (bar := _current.get()) and bar.unit == unit:
        bar.advance(amount)
