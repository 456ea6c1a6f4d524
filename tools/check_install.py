"""Installs mxrec from source as users would, and works with it. `make check-install` runs it."""

import functools
import sys
import tempfile
from pathlib import Path

import configure
from tools import checks, conda_forge
from tools.environment import Environment

# Not the version that pip would choose, nor the package.
_USERS_OWN = "tensorflow-cpu==2.19.*"


def _into_empty(source: str | Path, python: str | Path = sys.executable) -> str:
    with tempfile.TemporaryDirectory() as folder:
        return Environment.create(Path(folder), source, python=python).try_mxrec()


def _on_python(version: str) -> str:
    return _into_empty(
        configure.ROOT, conda_forge.prefix_of("python", f"{version}.0") / "bin/python"
    )


def _beside_tensorflow(*options: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        environment = Environment.create(Path(folder), _USERS_OWN, "setuptools>=77")
        with environment.left_alone():
            environment.install(*options, configure.ROOT)
        return environment.try_mxrec()


if __name__ == "__main__":
    *older, newest = (f"{major}.{minor}" for major, minor in configure.DEFAULT_TENSORFLOW)
    checks.main(
        __doc__,
        {
            **{version: functools.partial(_on_python, version) for version in older},
            "newest": lambda: _on_python(newest),
            "git": lambda: _into_empty(f"git+{configure.ROOT.as_uri()}"),
            "beside": _beside_tensorflow,
            "no-isolation": lambda: _beside_tensorflow("--no-build-isolation"),
        },
    )
