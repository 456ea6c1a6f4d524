"""Gives pip the op library: compiled for the user's TensorFlow, or as the Makefile made it."""

import os
import shlex
import shutil
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).resolve().parent))
import configure
from tools import op_library

_LIBRARIES = "absl-py", "filelock>=4", "fsspec>=2025", "ml-dtypes", "msgspec>=0.19", "rich"


class Library(Extension):
    """An op library, which is made already or else is yet to be compiled."""

    def __init__(self, origin: Path | configure.Build) -> None:
        self.origin = origin
        self.file = origin.name if isinstance(origin, Path) else origin.output
        super().__init__("mxrec." + self.file.replace(".", "_"), sources=[])


class BuildOps(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")[:-1], self.ext_map[fullname].file)

    def build_extension(self, ext: Library) -> None:
        library = ext.origin
        if isinstance(library, configure.Build):
            compiler = shlex.split(os.environ.get("CXX", "c++"))
            if not shutil.which(compiler[0]):
                sys.exit(f"There is no `{compiler[0]}`. Install a C++17 compiler, or set CXX.")
            [library] = op_library.compile_for([library], compiler, Path(self.build_temp))
        output = Path(self.get_ext_fullpath(ext.name))
        output.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(library, output)


class AnyPythonWheel(bdist_wheel):
    """TensorFlow loads the library, so it is tied to the platform and not to one Python."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]

    def run(self) -> None:
        if not self.distribution.ext_modules:
            sys.exit("There is no TensorFlow to build for. Install it, or allow build isolation.")
        # Whatever an earlier build left there would be packed too.
        shutil.rmtree(self.get_finalized_command("build").build_lib, ignore_errors=True)
        super().run()


def describe(libraries: list[Library], *requirements: str, **options: list[str]) -> None:
    # Keras 3.16.0 cannot save a model under NumPy 1, which these two versions of TensorFlow need.
    numpy_1 = any(library.file in ("_ops_tf2.16.so", "_ops_tf2.17.so") for library in libraries)
    setup(
        ext_modules=libraries,
        cmdclass={"build_ext": BuildOps, "bdist_wheel": AnyPythonWheel},
        install_requires=[*requirements, "keras>=3.15,<4" + ",!=3.16.0" * numpy_1, *_LIBRARIES],
        **options,
    )


if prebuilt := os.environ.get("MXREC_OPS_LIBRARIES"):
    # These require no TensorFlow, or pip would put `tensorflow` over a user's `tensorflow-cpu`.
    describe([Library(Path(path)) for path in prebuilt.split(os.pathsep)], configure.NUMPY)
# pip isolates a build through PYTHONPATH, so -E finds the user's own TensorFlow. That has just been
# imported, so its NumPy needs no bound.
elif build := configure.detect(sys.executable, "-E"):
    describe([Library(build)], f"{build.package}=={build.version}.*")
elif build := configure.detect(sys.executable):
    describe([Library(build)], f"{build.package}=={build.version}.*", configure.NUMPY)
else:
    # pip installs these for the build, and then runs this file again.
    describe([], setup_requires=configure.default_requirements())
