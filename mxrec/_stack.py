"""The call stack, which holds what Keras and TensorFlow do not tell a layer or a variable."""

import inspect
from collections.abc import Iterator
from types import FrameType


def frames(start: FrameType | None = None) -> Iterator[FrameType]:
    """From `start`, or else the caller, outwards."""
    if start is None:
        own = inspect.currentframe()
        start = own and own.f_back
    while start is not None:
        yield start
        start = start.f_back


def module_of(frame: FrameType) -> str:
    """AutoGraph renames a function and rewrites its code, but leaves it in its module."""
    return frame.f_globals.get("__name__", "")


def owner_of(frame: FrameType) -> object:
    """The object whose method this is, or None."""
    return frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
