"""faiss-cpu's exact search."""

from typing import Any

import faiss

from benchmarks.contenders import _search

_index = faiss.IndexFlatIP(_search.DIM)
use_threads = faiss.omp_set_num_threads


def version() -> str:
    return f"faiss-cpu {faiss.__version__}"


def fill(rows: int) -> None:
    _index.add(_search.rows_of(rows))


def search(count: int, seconds: float) -> dict[str, Any]:
    return _search.timed(lambda queries: _index.search(queries, _search.K)[1], count, seconds)
