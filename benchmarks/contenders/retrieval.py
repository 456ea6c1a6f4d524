"""mxrec's measurements of a table as a whole: its search, and its random keys."""

import functools
import statistics
import timeit
from typing import Any

import numpy as np

import mxrec
from benchmarks.contenders import _search
from benchmarks.contenders._tensorflow import use_threads as use_threads


@functools.cache
def _table() -> Any:
    return mxrec.SparseEmbedding(_search.DIM).table


def fill(rows: int) -> None:
    _table().assign(np.arange(rows), _search.rows_of(rows))


def search(count: int, seconds: float) -> dict[str, Any]:
    return _search.timed(lambda queries: _table().top_k(queries, _search.K)[1], count, seconds)


def draws(rows: int, power: float) -> float:
    """The milliseconds of 1,024 draws, each time after the counts of 4,096 keys have changed."""
    table, random = mxrec.SparseEmbedding(1, count_keys=True).table, np.random.default_rng(0)
    table.assign(np.arange(rows), np.zeros((rows, 1), np.float32))

    def change() -> None:
        table.assign(random.integers(rows, size=4096), np.zeros((4096, 1), np.float32))

    times = timeit.repeat(
        lambda: table.random_keys(1024, power=power), change, repeat=200, number=1
    )
    return 1e3 * statistics.median(times)
