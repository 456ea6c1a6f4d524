"""Tells traces from Ascend files, and holds them to their size limits."""

from collections.abc import Sequence
from pathlib import Path

from mxrec.profiler import _ascend, _merge, _trace
from mxrec.profiler._matrix import Matrix


def read(paths: Sequence[Path]) -> Matrix:
    """Merges all inputs. A fault raises `OSError` or `ValueError`, naming the file."""
    traces, matrices = [], []
    for path in paths:
        if path.is_dir():
            if not (found := _trace.find(path)):
                raise ValueError(f"{path}: the directory holds no trace (rank-N.jsonl)")
            traces += [found[rank] for rank in sorted(found)]
        elif path.suffix == ".jsonl":
            traces.append(path)
        else:
            matrices.append(path)
    if traces and matrices:
        matrices[0].stat()  # A mistyped directory is better reported as missing.
        raise ValueError(f"{matrices[0]}: an Ascend file cannot be merged with recorded traces")
    if traces:
        return _merge.read(_within(_trace.MAX_BYTES, traces))
    return _ascend.read(_within(_ascend.MAX_BYTES, matrices))


def _within(limit: int, paths: Sequence[Path]) -> list[Path]:
    """The distinct files, provided that together they are within the limit."""
    files: dict[tuple[int, int], Path] = {}
    total = 0
    for path in paths:
        status = path.stat()
        if files.setdefault((status.st_dev, status.st_ino), path) is path:
            total += status.st_size
        if total > limit:
            raise ValueError(f"{path}: the input is larger than the limit of {limit >> 20:,} MiB")
    return list(files.values())
