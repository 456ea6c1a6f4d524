"""Says which modules are calling. It reads nothing else from the call stack."""

import itertools
import sys
import warnings
from collections.abc import Iterator
from types import FrameType


def callers() -> Iterator[tuple[str, str]]:
    """Yields the module and the name of each function on the stack, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame.f_globals.get("__name__", ""), frame.f_code.co_name
        frame = frame.f_back


def warn_user(message: str) -> None:
    """Warns at the line that called mxrec, however deep inside mxrec this is."""
    inside = itertools.takewhile(lambda caller: caller[0].startswith("mxrec."), callers())
    warnings.warn(message, stacklevel=1 + len(list(inside)))
