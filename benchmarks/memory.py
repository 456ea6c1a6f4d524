"""This process's resident memory, as Linux counts it."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path


def _status(field: str) -> int:
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def resident() -> int:
    return _status("VmRSS")


@dataclasses.dataclass
class Usage:
    start: int
    growth: int = 0
    peak_growth: int = 0


@contextlib.contextmanager
def watch() -> Iterator[Usage]:
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    usage = Usage(resident())
    yield usage
    usage.growth, usage.peak_growth = resident() - usage.start, _status("VmHWM") - usage.start
