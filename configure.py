#!/usr/bin/env python3
"""Points the build at the TensorFlow of the Python that runs this file.

This is the one place that says what is compiled and with which flags. Run as a script, it writes
them for Bazel; setup.py imports them, so pip needs no Bazel.
"""

import dataclasses
import json
import os
import shlex
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent

# Patterns within cc/core and cc/ops.
SOURCES = ["*.cc"]
TESTS = ["*_test.cc"]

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


@dataclasses.dataclass(frozen=True)
class Build:
    """What compiling against one installed TensorFlow takes."""

    version: str  # major.minor: an op library loads under no other
    include: str
    library: str
    flags: list[str]

    @property
    def output(self) -> str:
        """The op library's file name, from which mxrec/_library.py reads the version."""
        return f"_ops_tf{self.version}.so"


def detect() -> Build:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    try:
        import tensorflow as tf
    except ModuleNotFoundError as error:
        sys.exit(f"{sys.executable} cannot import TensorFlow ({error}). Run `make build` instead.")
    abi_flags = [flag for flag in tf.sysconfig.get_compile_flags() if not flag.startswith("-I")]
    return Build(
        version=".".join(tf.__version__.split(".")[:2]),
        include=tf.sysconfig.get_include(),
        library=os.path.join(tf.sysconfig.get_lib(), "libtensorflow_framework.so.2"),
        flags=abi_flags + COMPILE_FLAGS,
    )


def sources() -> list[Path]:
    def matching(patterns: list[str]) -> set[Path]:
        return {path for pattern in patterns for path in ROOT.glob(f"cc/*/{pattern}")}

    return sorted(matching(SOURCES) - matching(TESTS))


def main() -> None:
    build = detect()
    settings = {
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
    print(f"Configured for TensorFlow {build.version}.")


if __name__ == "__main__":
    main()
