"""This process's resident memory, as Linux counts it."""

import contextlib
import ctypes
import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path


def _status(field: str) -> int:
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def resident() -> int:
    return _status("VmRSS")


def _in_use() -> int:
    """Leaves out freed input batches, of which malloc keeps tens of megabytes in some runs."""
    ctypes.CDLL(None).malloc_trim(0)
    return resident()


@dataclasses.dataclass
class Usage:
    start: int
    growth: int = 0
    peak_growth: int = 0


@contextlib.contextmanager
def watch() -> Iterator[Usage]:
    usage = Usage(_in_use())
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    yield usage
    usage.growth, usage.peak_growth = _in_use() - usage.start, _status("VmHWM") - usage.start
