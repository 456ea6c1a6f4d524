"""Builds the GPU kernels, tests them, runs compute-sanitizer, and times them beside PyTorch."""

import argparse
import concurrent.futures
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

try:
    import torch
except ModuleNotFoundError:
    sys.exit(f"{sys.executable} has no PyTorch. Use a Python that has it; nothing else is needed.")

import configure
from benchmarks.gpu import bag_timing, build, compare, table_timing
from benchmarks.gpu.kernels import Kernels

_STEPS = "check", "sanitize", "time"


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "steps", nargs="*", metavar="STEP", help=f"any of {', '.join(_STEPS)} (default: all)"
    )
    parser.add_argument(
        "--emulate",
        action="store_true",
        help="run the kernels' threads on the CPU, which needs no nvcc and no GPU",
    )
    parser.add_argument(
        "--build",
        type=Path,
        metavar="FOLDER",
        help="only build, into this folder, which needs no GPU",
    )
    parser.add_argument("--built", type=Path, metavar="FOLDER", help="use what --build made")
    parser.add_argument(
        "--compare-only",
        type=Path,
        metavar="LIBRARY",
        help="only check a library that is already built; compute-sanitizer runs this",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.steps) - set(_STEPS):
        parser.error(f"there is no step '{min(unknown)}'; choose from {', '.join(_STEPS)}")
    if arguments.emulate and "sanitize" in arguments.steps:
        parser.error("compute-sanitizer needs a GPU; `make sanitize` checks the emulation")
    return arguments


def _build(folder: Path, emulate: bool) -> None:
    if emulate:
        return build.build(folder, None)
    architectures = configure.CUDA_ARCHITECTURES
    if torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability()
        architectures = [10 * major + minor]
    build.build(folder, architectures)
    print(f"Built the kernels with nvcc for {', '.join(f'sm_{a}' for a in architectures)}.")


def _name_of(device: str) -> str:
    if device == "cpu":
        return "the CPU, emulated"
    if not torch.cuda.is_available():
        sys.exit(
            f"PyTorch {torch.__version__} sees no GPU, so nothing was run. Use a machine with an "
            "NVIDIA GPU and a CUDA build of PyTorch, or pass --emulate to run on the CPU."
        )
    return torch.cuda.get_device_name()


def _compare(library: Path, device: str) -> None:
    where = _name_of(device)
    cases = compare.run(Kernels(library), device)
    print(f"{cases} random cases agree with PyTorch {torch.__version__} on {where}.")


def _sanitize(folder: Path) -> list[str]:
    """Returns what went wrong."""
    sanitizer = shutil.which("compute-sanitizer")
    if sanitizer is None:
        return ["compute-sanitizer is not on PATH, so memory accesses were not checked."]
    comparison = [sys.executable, "-m", "benchmarks.gpu", "--compare-only", build.library(folder)]
    runs: list[tuple[str, list[Any]]] = [("memcheck", comparison)] + [
        (tool, [test]) for test in build.tests(folder) for tool in ("memcheck", "synccheck")
    ]
    # The kernels check their own CUDA calls, and those of PyTorch are not on trial.
    options = ["--report-api-errors", "no", "--error-exitcode", "1"]
    # Within PyTorch's cached blocks, a stray access would pass for a valid one.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}

    def problem(tool: str, program: list[Any]) -> str | None:
        name = f"compute-sanitizer's {tool} on {program[-1].name}"
        command = [sanitizer, "--tool", tool, *options, *program]
        run = subprocess.run(command, cwd=configure.ROOT, env=environment, capture_output=True)
        if run.returncode != 0:
            return f"{name} failed:\n{(run.stdout + run.stderr).decode()[:8000]}"
        print(f"{name}: no errors.")
        return None

    with concurrent.futures.ThreadPoolExecutor() as pool:
        return list(filter(None, pool.map(problem, *zip(*runs, strict=True))))


def _run(steps: list[str], folder: Path, device: str) -> list[str]:
    where = _name_of(device)
    if "check" in steps:
        for test in build.tests(folder):
            if subprocess.run([test], check=False).returncode != 0:
                return [f"{test.name} failed on {where}."]
        _compare(build.library(folder), device)
    problems = _sanitize(folder) if "sanitize" in steps and device == "cuda" else []
    if "time" in steps:
        print(f"\nTimes on {where}, beside PyTorch {torch.__version__}.")
        shrink = 1 if device == "cuda" else 1024
        if shrink > 1:
            print("They are the emulation's, on small inputs, and say nothing about a GPU.")
        for suite in bag_timing, table_timing:
            suite.run(Kernels(build.library(folder)), device, shrink)
    return problems


def main() -> None:
    arguments = _parse_arguments()
    device = "cpu" if arguments.emulate else "cuda"
    if arguments.compare_only:
        return _compare(arguments.compare_only.resolve(), device)
    if arguments.build:
        return _build(arguments.build, arguments.emulate)
    with tempfile.TemporaryDirectory() as temporary:
        folder = (arguments.built or Path(temporary)).resolve()
        if not arguments.built:
            _build(folder, arguments.emulate)
        sys.exit("\n".join(_run(arguments.steps or list(_STEPS), folder, device)) or None)


if __name__ == "__main__":
    main()
