"""Builds the op library for pip, from configure.py's sources and flags, without Bazel."""

import os
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).resolve().parent))
import configure

BUILD = configure.detect()
# Keras 3.16.0 cannot save a model under NumPy 1, which these two versions of TensorFlow need.
KERAS = "keras>=3.15,<4" + (",!=3.16.0" if BUILD.version in ("2.16", "2.17") else "")


class BuildOps(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")[:-1], BUILD.output)

    def build_extension(self, ext: Extension) -> None:
        output = Path(self.get_ext_fullpath(ext.name))
        output.parent.mkdir(parents=True, exist_ok=True)
        # The Makefile passes Bazel's output, to spare a second compilation.
        if prebuilt := os.environ.get("MXREC_OPS_LIBRARY"):
            shutil.copyfile(prebuilt, output)
            return
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        flags = [*BUILD.flags, f"-I{configure.ROOT}", "-isystem", BUILD.include]

        def compile_one(source: Path) -> str:
            target = Path(self.build_temp, source.relative_to(configure.ROOT)).with_suffix(".o")
            target.parent.mkdir(parents=True, exist_ok=True)
            subprocess.run([*compiler, *flags, "-c", source, "-o", target], check=True)
            return str(target)

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            objects = list(pool.map(compile_one, configure.sources()))
        link = ["-shared", *objects, BUILD.library, *configure.LINK_FLAGS]
        subprocess.run([*compiler, *link, "-o", output], check=True)


class AnyPythonWheel(bdist_wheel):
    """TensorFlow loads the library, so it is tied to the platform and not to one Python."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension("mxrec._ops", sources=[])],
    cmdclass={"build_ext": BuildOps, "bdist_wheel": AnyPythonWheel},
    install_requires=[f"tensorflow=={BUILD.version}.*", KERAS, "absl-py"],
)
