"""Installs mxrec from source as users would, and works with it. `make check-install` runs it."""

import tempfile
from pathlib import Path

import configure
from tools import checks
from tools.environment import Environment

# Not the version that pip would choose, nor the package.
_USERS_OWN = "tensorflow-cpu==2.19.*"


def _into_empty(source: str | Path) -> str:
    with tempfile.TemporaryDirectory() as folder:
        return Environment.create(Path(folder), source).try_mxrec()


def _beside_tensorflow(*options: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        environment = Environment.create(Path(folder), _USERS_OWN, "setuptools>=77")
        with environment.left_alone():
            environment.install(*options, configure.ROOT)
        return environment.try_mxrec()


if __name__ == "__main__":
    checks.main(
        __doc__,
        {
            "source": lambda: _into_empty(configure.ROOT),
            "git": lambda: _into_empty(f"git+{configure.ROOT.as_uri()}"),
            "beside": _beside_tensorflow,
            "no-isolation": lambda: _beside_tensorflow("--no-build-isolation"),
        },
    )
