"""Builds the manylinux wheel, which holds the op library for each TensorFlow. `make wheel` runs it.

Only what has changed since the last run is compiled.
"""

import os
import platform
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import configure
from tools import conda_forge, op_library
from tools.environment import CACHE, TENSORFLOWS, Environment

# That of TensorFlow 2.21 itself. auditwheel fails the build if a library needs anything newer.
PLATFORM = "manylinux_2_27_x86_64"


def wheel() -> Path:
    """Where `build` puts it."""
    project = tomllib.loads((configure.ROOT / "pyproject.toml").read_text())["project"]
    return configure.ROOT / f"dist/mxrec-{project['version']}-py3-none-{PLATFORM}.whl"


def _link_flags(gcc: Path) -> list[str]:
    """The platform promises only GCC 7's libstdc++. What that lacks is copied from GCC 12's.

    Copying all of it would give the process two sets of locales and of exception state, and
    streams and exceptions pass between TensorFlow and the ops.
    """
    shared = conda_forge.prefix_of("libstdcxx-ng", "7.3.0") / "lib/libstdc++.so.6"
    # GCC's own rules, since conda's write the compiler's folder into each library's search path.
    specs = CACHE / "gcc.specs"
    specs.write_bytes(subprocess.check_output([gcc, "-dumpspecs"]))
    linker = "-Wl,--no-undefined,--exclude-libs=ALL,--gc-sections,--strip-debug"
    return [f"-specs={specs}", str(shared), "-l:libstdc++.a", linker]


def _libraries() -> list[Path]:
    builds = []
    for version in TENSORFLOWS:
        build = configure.detect(Environment.with_tensorflow(version).python, "-I")
        assert build is not None
        builds.append(build)
    toolchain = conda_forge.prefix_of("gxx_impl_linux-64", "12.4.0", "sysroot_linux-64==2.28")
    gcc = toolchain / "bin/x86_64-conda-linux-gnu-g++"
    ccache = conda_forge.prefix_of("ccache", "4.11.3") / "bin/ccache"
    compiler = [
        str(ccache),
        f"cache_dir={CACHE / 'ccache'}",
        f"base_dir={configure.ROOT}",
        str(gcc),
    ]
    print(f"Compiling for TensorFlow {', '.join(TENSORFLOWS)}", flush=True)
    return op_library.compile_for(builds, compiler, CACHE / "objects", _link_flags(gcc))


def build() -> None:
    if platform.machine() != "x86_64":
        sys.exit("The manylinux wheel is for x86-64. On this machine, use `make local-wheel`.")
    if sys.version_info >= (3, 13):
        sys.exit(
            f"TensorFlow {min(TENSORFLOWS)} needs Python 3.12 or earlier. Remove .venv, and run "
            "`make wheel PYTHON=python3.12`. That wheel also serves later Pythons."
        )
    wheel().unlink(missing_ok=True)
    libraries = os.pathsep.join(map(str, _libraries()))
    tools = Environment.kept("tools", "auditwheel>=6.3", "patchelf", "setuptools>=77")
    with tempfile.TemporaryDirectory() as work:
        pack = ["wheel", "--no-build-isolation", "--no-deps", f"--wheel-dir={work}"]
        tools.pip(*pack, configure.ROOT, MXREC_OPS_LIBRARIES=libraries)
        [untagged] = Path(work).glob("*.whl")
        repair = ["repair", f"--plat={PLATFORM}", "--only-plat", f"--wheel-dir={wheel().parent}"]
        # The user's TensorFlow has loaded this before it loads the ops.
        tools.run(
            "python",
            "-m",
            "auditwheel",
            *repair,
            "--exclude=libtensorflow_framework.so.2",
            untagged,
        )
    print(f"{wheel()}: {wheel().stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    build()
