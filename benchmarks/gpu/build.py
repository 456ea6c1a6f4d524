"""Compiles the kernels into a library that needs neither TensorFlow nor Bazel."""

import os
import shlex
import subprocess
from pathlib import Path

import configure

_CORE = configure.ROOT / "cc/core"
_SOURCES = [_CORE / "bags/bags.cc", _CORE / "cuda/device_bags.cc", _CORE / "cuda/c_api.cc"]


def for_gpu(library: Path, architectures: list[int]) -> None:
    compiler = [configure.find_nvcc(), *configure.nvcc_flags(architectures), "-lineinfo"]
    _compile(compiler, _CORE / "cuda/cuda_device.cu", library)


def emulated(library: Path) -> None:
    compiler = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++17", *configure.COMPILE_FLAGS]
    _compile(compiler, _CORE / "cuda/emulated_device.cc", library)


def _compile(compiler: list[str], device: Path, library: Path) -> None:
    files = [*map(str, _SOURCES), str(device), "-o", str(library)]
    subprocess.run([*compiler, f"-I{configure.ROOT}", "-shared", *files], check=True)
