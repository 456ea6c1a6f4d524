"""Bare C++ loops over the same rows, on huge pages and with no hashing, sorting or arithmetic."""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.contenders import Case
from benchmarks.workloads import Workload


def use_threads(count: int) -> None:
    os.environ["OMP_NUM_THREADS"] = str(count)


def _library(floats: int, ahead: int) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(__file__).with_suffix(".cc"), f"{folder}/floors.so"
        flags = ["-O3", "-fopenmp", "-shared", "-fPIC", f"-DFLOATS={floats}", f"-DAHEAD={ahead}"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", output], check=True)
        return ctypes.CDLL(output)


def _case(function: str, workload: Workload, floats: int, distinct: bool) -> Case:
    # NumPy asks for huge pages for an array this large.
    room = np.ones(workload.tables * workload.rows * floats + 16, np.uint32)
    start = room[-room.ctypes.data % 64 // 4 :]
    ahead = 48 * 64 // max(floats, 64)  # rows to prefetch ahead
    loop = getattr(_library(floats, ahead), function)

    def call(ids: np.ndarray) -> None:
        loop(start.ctypes, ids.ctypes, ctypes.c_int64(len(ids) - ahead))

    def prepare(batch: np.ndarray) -> np.ndarray:
        rows = batch + workload.rows * np.arange(workload.tables)[:, None, None]
        return np.pad(np.unique(rows) if distinct else rows.ravel(), (0, ahead))

    return Case(prepare, call)


def read(workload: Workload) -> Case:
    return _case("Read", workload, workload.dim, distinct=False)


def modify(workload: Workload) -> Case:
    """Each distinct row once, with Adagrad's state beside it."""
    return _case("Modify", workload, 2 * workload.dim, distinct=True)
