"""Compiles the kernels and their tests into programs that need neither TensorFlow nor Bazel."""

import concurrent.futures
import os
import shlex
import subprocess
from pathlib import Path

import configure

_CORE = configure.ROOT / "cc/core"
_CUDA = _CORE / "cuda"
_TESTS = sorted(_CUDA.glob("*_test.cc"))
_API, _EMULATED = _CUDA / "c_api.cc", _CUDA / "emulated_device.cc"
_HELPERS = "bag_twins", "batch", "optimizer_twin", "tables", "test"


def library(folder: Path) -> Path:
    return folder / "kernels.so"


def tests(folder: Path) -> list[Path]:
    return [folder / source.stem for source in _TESTS]


def build(folder: Path, architectures: list[int] | None) -> None:
    """Without `architectures`, the kernels run on the CPU."""
    cxx = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++17", *configure.COMPILE_FLAGS]
    if architectures is None:
        device, compiler, linker = _EMULATED, cxx, [*cxx, *configure.LINK_FLAGS]
    else:
        linker = [configure.find_nvcc(), *configure.nvcc_flags(architectures)]
        device, compiler = _CUDA / "cuda_device.cu", [*linker, "-lineinfo"]
    core = [source for source in configure.sources() if source.is_relative_to(_CORE)]
    core += sorted(set(_CUDA.glob("*.cc")) - {_API, _EMULATED, *_TESTS})
    helpers = [_CORE / f"testing/{stem}.cc" for stem in _HELPERS]

    def object_of(source: Path) -> Path:
        return folder / "objects" / f"{source.parent.name}_{source.stem}.o"

    def compile_(source: Path) -> None:
        command = [*(compiler if source == device else cxx), f"-I{configure.ROOT}", "-c"]
        subprocess.run([*command, source, "-o", object_of(source)], check=True)

    def link(output: Path, own: list[Path], *flags: str) -> None:
        objects = map(object_of, [*own, device, *core])
        subprocess.run([*linker, *flags, *objects, "-o", output], check=True)

    (folder / "objects").mkdir(parents=True, exist_ok=True)
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile_, [device, *_TESTS, *core, *helpers, _API]))
    link(library(folder), [_API], "-shared")
    for program, source in zip(tests(folder), _TESTS, strict=True):
        link(program, [source, *helpers])
