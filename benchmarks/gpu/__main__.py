"""Builds the GPU kernels, checks them against PyTorch, runs compute-sanitizer, and times them."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

try:
    import torch
except ModuleNotFoundError:
    sys.exit(f"{sys.executable} has no PyTorch. Use a Python that has it; nothing else is needed.")

import configure
from benchmarks.gpu import build, compare, timing
from benchmarks.gpu.kernels import Kernels


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "--emulate",
        action="store_true",
        help="run the kernels' threads on the CPU, which needs no nvcc and no GPU",
    )
    parser.add_argument(
        "--compare-only",
        type=Path,
        metavar="LIBRARY",
        help="only check a library that is already built; compute-sanitizer runs this",
    )
    return parser.parse_args()


def _build_for_gpu(library: Path) -> None:
    architectures = configure.CUDA_ARCHITECTURES
    if torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability()
        architectures = [10 * major + minor]
    build.for_gpu(library, architectures)
    print(f"Built the kernels with nvcc for {', '.join(f'sm_{a}' for a in architectures)}.")


def _compare(library: Path, device: str) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit(
            f"PyTorch {torch.__version__} sees no GPU, so nothing was run. Use a machine with an "
            "NVIDIA GPU and a CUDA build of PyTorch, or pass --emulate to run on the CPU."
        )
    cases = compare.run(Kernels(library), device)
    where = torch.cuda.get_device_name() if device == "cuda" else "the CPU, emulated"
    print(f"{cases} random cases agree with PyTorch {torch.__version__} on {where}.")


def _sanitize(library: Path) -> str | None:
    """Returns what went wrong, if anything did."""
    sanitizer = shutil.which("compute-sanitizer")
    if sanitizer is None:
        return "compute-sanitizer is not on PATH, so memory accesses were not checked."
    # The kernels check their own CUDA calls, and those of PyTorch are not on trial.
    options = ["--tool", "memcheck", "--report-api-errors", "no", "--error-exitcode", "1"]
    check = [sys.executable, "-m", "benchmarks.gpu", "--compare-only", str(library)]
    command = [sanitizer, *options, *check]
    # Within PyTorch's cached blocks, a stray access would pass for a valid one.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    failed = subprocess.run(command, cwd=configure.ROOT, env=environment).returncode != 0
    return "The run under compute-sanitizer failed. Its report is above." if failed else None


def main() -> None:
    arguments = _parse_arguments()
    if arguments.compare_only:
        return _compare(arguments.compare_only.resolve(), "cpu" if arguments.emulate else "cuda")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernels.so")
        if arguments.emulate:
            build.emulated(library)
            _compare(library, "cpu")
            print("These times are the emulation's, and say nothing about a GPU.")
            timing.run(Kernels(library), "cpu", rows=4_000, dim=128, bags=64)
        else:
            _build_for_gpu(library)
            _compare(library, "cuda")
            problem = _sanitize(library)
            timing.run(Kernels(library), "cuda", rows=4_000_000, dim=128, bags=65_536)
            sys.exit(problem)


if __name__ == "__main__":
    main()
