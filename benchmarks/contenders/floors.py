"""Bare C++ on huge pages: loops that only touch the rows, and a whole step on many tables."""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.contenders import INITIAL_ACCUMULATOR, LEARNING_RATE, Case
from benchmarks.workloads import Workload


def use_threads(count: int) -> None:
    os.environ["OMP_NUM_THREADS"] = str(count)


def _library(name: str, *flags: str) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(__file__).with_name(name), f"{folder}/library.so"
        compiler = [os.environ.get("CXX", "c++"), "-O3", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run([*compiler, *flags, source, "-o", output], check=True)
        return ctypes.CDLL(output)


def _aligned(count: int, dtype: type) -> np.ndarray:
    """Ones of 4 bytes that start at a cache line. NumPy asks for huge pages for a large array."""
    room: np.ndarray = np.ones(count + 16, dtype)
    return room[-room.ctypes.data % 64 // 4 :][:count]


def _case(function: str, workload: Workload, floats: int, distinct: bool) -> Case:
    start = _aligned(workload.tables * workload.rows * floats, np.uint32)
    ahead = 48 * 64 // max(floats, 64)  # rows to prefetch ahead
    loop = getattr(_library("floors.cc", f"-DFLOATS={floats}", f"-DAHEAD={ahead}"), function)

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


def step(workload: Workload) -> Case:
    """The index, the output, the gradient and the update, for bags of one id."""
    library = _library("bare_step.cc", "-march=native", "-fno-math-errno", f"-DDIM={workload.dim}")
    values, rows = workload.values(), ctypes.c_int64(workload.rows)
    for _ in range(workload.tables):
        library.AddTable(
            workload.keys.ctypes, values.ctypes, rows, ctypes.c_float(INITIAL_ACCUMULATOR)
        )
    given = workload.upstream()
    out, upstream = (_aligned(given.size, np.float32).reshape(given.shape) for _ in range(2))
    upstream[:], rate = given, ctypes.c_float(LEARNING_RATE)

    def call(keys: np.ndarray) -> np.ndarray:
        library.Step(keys.ctypes, workload.bags, out.ctypes, upstream.ctypes, rate)
        return out

    def read(rows: np.ndarray) -> np.ndarray:
        found = np.empty((len(rows), workload.dim), np.float32)
        library.ReadLastTable(workload.keys[rows].ctypes, len(rows), found.ctypes)
        return found

    return Case(lambda batch: workload.keys[batch], call, read)
