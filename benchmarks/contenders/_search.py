"""The workload of a search, which every contender draws alike."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import memory

DIM, K = 64, 100


def rows_of(count: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((count, DIM), np.float32)


def timed(search: Callable[[np.ndarray], Any], count: int, seconds: float) -> dict[str, Any]:
    """`search` returns the numbers of each query's best rows."""
    queries, times = np.random.default_rng(1).standard_normal((count, DIM), np.float32), [0.0]
    with memory.watch() as used:
        found = np.asarray(search(queries))
    while sum(times) < seconds:
        start = time.perf_counter()
        search(queries)
        times.append(time.perf_counter() - start)
    return {"ms": 1e3 * np.median(times[1:]), "peak": used.peak_growth, "found": found.tolist()}
