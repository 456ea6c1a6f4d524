"""The call stack, which holds what Keras and TensorFlow do not tell a layer or a variable."""

import itertools
import sys
import warnings
from collections.abc import Iterator
from types import FrameType


def caller() -> FrameType:
    """The frame that called the function that asks."""
    return sys._getframe(2)


def frames(start: FrameType | None = None) -> Iterator[FrameType]:
    """From `start`, or else the caller of the function that asks, outwards.

    A function that held its own frame would keep the whole stack alive until the next collection.
    """
    return _outwards(start or sys._getframe(2))


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    """AutoGraph renames a function and rewrites its code, but leaves it in its module."""
    return frame.f_globals.get("__name__", "")


def owner_of(frame: FrameType) -> object:
    """The object whose method this is, or None.

    Reading a frame's locals leaves a copy of them on it, which keeps what they later let go of
    alive. So ask this only of frames that end soon.
    """
    return frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None


def warn_user(message: str) -> None:
    """Warns at the line that called mxrec, however deep inside it this is."""
    inside = itertools.takewhile(lambda frame: module_of(frame).startswith("mxrec."), frames())
    warnings.warn(message, stacklevel=2 + sum(1 for _ in inside))
