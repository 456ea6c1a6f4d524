"""Compiles the op library with a C++ compiler alone, for pip and for the wheel."""

import os
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import configure


def compile_for(
    builds: Sequence[configure.Build],
    compiler: Sequence[str],
    folder: Path,
    link_flags: Sequence[str] = (),
) -> list[Path]:
    """Makes a library for each TensorFlow in `folder`. They share the objects of cc/core."""
    flags = builds[0].flags
    if any(build.flags != flags for build in builds):
        raise ValueError(f"These versions of TensorFlow differ in their flags: {builds}")
    folder = folder.resolve()
    sources = [source.relative_to(configure.ROOT) for source in configure.sources()]
    core = [source for source in sources if source.is_relative_to("cc/core")]

    # TensorFlow's headers take longer to compile than any file of cc/ops, so those are one unit.
    folder.mkdir(parents=True, exist_ok=True)
    ops = folder / "ops.cc"
    ops.write_text("".join(f'#include "{source}"\n' for source in sources if source not in core))

    def run(output: Path, *arguments: str | Path) -> Path:
        output.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run([*compiler, *arguments, "-o", output], cwd=configure.ROOT, check=True)
        return output

    def compile_core(source: Path) -> Path:
        return run(folder / source.with_suffix(".o"), *flags, "-I.", "-c", source)

    def compile_ops(build: configure.Build) -> Path:
        output = folder / f"ops-{build.version}.o"
        return run(output, *flags, "-I.", "-isystem", build.include, "-c", ops)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        compiling_ops = pool.map(compile_ops, builds)
        objects = list(pool.map(compile_core, core))
    link = ["-shared", *configure.LINK_FLAGS, *link_flags]
    return [
        run(folder / build.output, own, *objects, *link, build.library)
        for build, own in zip(builds, compiling_ops, strict=True)
    ]
