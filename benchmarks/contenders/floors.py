"""Bare C++ loops over the same rows, on huge pages and with no hashing, sorting or arithmetic."""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.contenders import Case
from benchmarks.workloads import Workload

_SPARE_IDS = 48  # at least kAhead


def use_threads(count: int) -> None:
    os.environ["OMP_NUM_THREADS"] = str(count)


def _library(floats: int) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(__file__).with_suffix(".cc"), f"{folder}/floors.so"
        flags = ["-O3", "-fopenmp", "-shared", "-fPIC", f"-DFLOATS={floats}"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", output], check=True)
        return ctypes.CDLL(output)


def _case(function: str, workload: Workload, floats: int, distinct: bool) -> Case:
    # NumPy asks for huge pages for an array this large.
    room = np.ones(workload.tables * workload.rows * floats + 16, np.uint32)
    start = room[-room.ctypes.data % 64 // 4 :]
    loop = getattr(_library(floats), function)

    def call(ids: np.ndarray) -> None:
        loop(start.ctypes, ids.ctypes, ctypes.c_int64(len(ids) - _SPARE_IDS))

    def prepare(batch: np.ndarray) -> np.ndarray:
        rows = batch + workload.rows * np.arange(workload.tables)[:, None, None]
        return np.pad(np.unique(rows) if distinct else rows.ravel(), (0, _SPARE_IDS))

    return Case(prepare, call)


def read(workload: Workload) -> Case:
    return _case("Read", workload, workload.dim, distinct=False)


def modify(workload: Workload) -> Case:
    """Each distinct row once, with Adagrad's state beside it."""
    return _case("Modify", workload, 2 * workload.dim, distinct=True)
