#!/usr/bin/env python3
"""Points the build at the TensorFlow of the Python that runs this file.

This is the one place that says what is compiled and with which flags. Run as a script, it writes
them for Bazel; tools/op_library.py imports them, so pip needs no Bazel.
"""

import argparse
import dataclasses
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent

# Patterns within cc, or within one of its Bazel packages.
SOURCES = ["**/*.cc"]
TESTS = ["**/*_test.cc"]
GPU_SOURCES = ["**/*_gpu.cc"]  # left out without --cuda

COMPILE_FLAGS = [
    "-O3",
    "-DNDEBUG",
    "-fPIC",
    "-fvisibility=hidden",
    # No fused multiply-add, so every instruction set gives the same bits.
    "-ffp-contract=off",
    # These let the optimizers' plain loops vectorise; none changes a result.
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fopenmp-simd",
    "-Wall",
]
LINK_FLAGS = ["-pthread"]

# By the version of Python. It is 2.21, on which all the tests run, wherever that exists.
DEFAULT_TENSORFLOW = {(3, 11): "2.21", (3, 12): "2.21", (3, 13): "2.21", (3, 14): "2.22"}
# TensorFlow 2.21 and 2.22 allow a later NumPy, and crash with it as they are imported.
NUMPY = "numpy<2.6"

# Code for 80 runs on 86 and 89 too. Each architecture adds a compilation of every kernel.
CUDA_ARCHITECTURES = [80, 90]


@dataclasses.dataclass(frozen=True)
class Build:
    """What compiling against one installed TensorFlow takes."""

    version: str  # major.minor: an op library loads under no other
    package: str  # its name to pip, such as tensorflow-cpu
    include: str
    library: str
    flags: list[str]

    @property
    def output(self) -> str:
        """The op library's file name, from which mxrec/_tf/library.py reads the version."""
        return f"_ops_tf{self.version}.so"


_DESCRIBE_TENSORFLOW = """
import importlib.metadata, importlib.util, json
if importlib.util.find_spec("tensorflow"):
    import tensorflow as tf
    print(json.dumps({
        "version": tf.__version__,
        "packages": importlib.metadata.packages_distributions()["tensorflow"],
        "include": tf.sysconfig.get_include(),
        "libraries": tf.sysconfig.get_lib(),
        "flags": tf.sysconfig.get_compile_flags(),
    }))
"""


def detect(*python: str | Path) -> Build | None:
    """The TensorFlow of the Python that this command starts, if it has one."""
    command = [*python, "-P", "-c", _DESCRIBE_TENSORFLOW]
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    if answer.returncode != 0:
        sys.exit(
            f"{answer.stderr}\n{python[0]} cannot import its TensorFlow. If it has NumPy 2.6 or "
            f"later, run `pip install '{NUMPY}'`."
        )
    if not answer.stdout:
        return None
    found = json.loads(answer.stdout.splitlines()[-1])
    major, minor = map(int, found["version"].split(".")[:2])
    if (major, minor) < (2, 16):
        sys.exit(f"mxrec needs TensorFlow 2.16 or later, but {python[0]} has {found['version']}.")
    return Build(
        version=f"{major}.{minor}",
        package=found["packages"][0],
        include=found["include"],
        library=os.path.join(found["libraries"], "libtensorflow_framework.so.2"),
        flags=[flag for flag in found["flags"] if not flag.startswith("-I")] + COMPILE_FLAGS,
    )


def default_requirements() -> list[str]:
    """What an environment gets if it has no TensorFlow."""
    python = sys.version_info[:2]
    if python not in DEFAULT_TENSORFLOW:
        first, *_, last = (f"{major}.{minor}" for major, minor in DEFAULT_TENSORFLOW)
        sys.exit(
            f"This is Python {python[0]}.{python[1]}, but mxrec and its TensorFlow need Python "
            f"{first} to {last}. Install it with one of those, or give make PYTHON=python{last}."
        )
    return [f"tensorflow=={DEFAULT_TENSORFLOW[python]}.*", NUMPY]


def find_nvcc() -> str:
    nvcc = shutil.which("nvcc")
    if nvcc is None:
        sys.exit("The GPU kernels need nvcc. Install the CUDA toolkit, and put its bin/ on PATH.")
    return nvcc


def nvcc_flags(architectures: list[int]) -> list[str]:
    """Machine code for each architecture, and PTX of the newest for GPUs that come after it."""
    newest = max(architectures)
    return [
        "-std=c++17",
        "-O3",
        "-DNDEBUG",
        "--fmad=false",  # as on the CPU
        "--threads=0",
        "-Xcompiler=-fPIC,-fvisibility=hidden",
        *(f"-gencode=arch=compute_{a},code=sm_{a}" for a in sorted(set(architectures))),
        f"-gencode=arch=compute_{newest},code=compute_{newest}",
    ]


def cuda_library_flags(nvcc: str) -> list[str]:
    """The -L flags that nvcc links with. Only it knows them, as it may be a wrapper script."""
    dry_run = [nvcc, "--dryrun", "-c", "any.cu"]
    lines = subprocess.run(dry_run, capture_output=True, text=True, check=True).stderr.splitlines()
    prefix = "#$ LIBRARIES="
    return [
        f for line in lines if line.startswith(prefix) for f in shlex.split(line[len(prefix) :])
    ]


def cuda_settings(architectures: list[int]) -> dict[str, str]:
    nvcc = find_nvcc()
    return {
        "compile": shlex.join([nvcc, *nvcc_flags(architectures)]),
        "libraries": shlex.join(cuda_library_flags(nvcc)),
    }


def sources() -> list[Path]:
    """The files of the op library, without its GPU kernels."""

    def matching(patterns: list[str]) -> set[Path]:
        return {path for pattern in patterns for path in (ROOT / "cc").glob(pattern)}

    folders = ["core/cuda/**/*", "core/testing/**/*"]
    return sorted(matching(SOURCES) - matching(TESTS + GPU_SOURCES + folders))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Configures the Bazel build.")
    parser.add_argument("--cuda", action="store_true", help="add the GPU kernels; needs nvcc")
    parser.add_argument(
        "--cuda-architectures",
        type=int,
        nargs="+",
        metavar="N",
        help=f"compute capabilities, 86 for 8.6 (default: {CUDA_ARCHITECTURES})",
    )
    arguments = parser.parse_args()
    if arguments.cuda_architectures and not arguments.cuda:
        parser.error("--cuda-architectures needs --cuda")
    return arguments


def main() -> None:
    # Imported here, since pip imports this file from a source distribution that lacks the module.
    from tools import conda_forge

    arguments = parse_arguments()
    architectures = arguments.cuda_architectures or CUDA_ARCHITECTURES
    cuda = cuda_settings(architectures) if arguments.cuda else {}
    build = detect(sys.executable)
    if build is None:
        sys.exit(f"{sys.executable} has no TensorFlow. Run `make build` instead.")
    settings = {
        "CUDA": cuda,
        "GOOGLETEST": str(conda_forge.path_of(*conda_forge.GOOGLETEST)),
        "GPU_SOURCES": GPU_SOURCES,
        "LINK_FLAGS": LINK_FLAGS,
        "OPS_LIBRARY": build.output,
        "SOURCES": SOURCES,
        "TESTS": TESTS,
        "TF_INCLUDE": build.include,
        "TF_LIBRARY": build.library,
    }
    header = "# Written by configure.py.\n"
    (ROOT / "tools/bazel/config.bzl").write_text(
        header
        + "".join(f"{k} = {json.dumps(v, ensure_ascii=False)}\n" for k, v in settings.items())
    )
    options = [f"--python_path={sys.executable}", *(f"--cxxopt={flag}" for flag in build.flags)]
    (ROOT / ".configure.bazelrc").write_text(
        header + "".join(f"build {shlex.quote(option)}\n" for option in options)
    )
    print(f"Configured for TensorFlow {build.version}, {'with' if cuda else 'without'} CUDA.")


if __name__ == "__main__":
    main()
