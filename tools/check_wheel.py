"""Installs the manylinux wheel as users would, and works with it. `make check-wheel` runs it."""

import functools
import os
import re
import sys
import tempfile
from pathlib import Path

from tools import checks
from tools.build_wheel import wheel
from tools.environment import TENSORFLOWS, Environment

_PUBLIC_NAMES = """
import inspect, mxrec
def names(module):
    for name in module.__all__:
        member = getattr(module, name)
        yield from names(member) if inspect.ismodule(member) else [f"{module.__name__}.{name}"]
for name in names(mxrec):
    print("public", name)
"""

# Under --strict an ignore that is not needed is an error, so each mistake must be seen.
_MISTAKES = """
layer = mxrec.SparseEmbedding(8, combiner=3)  # type: ignore[arg-type]
layer.table.sample("many")  # type: ignore[arg-type]
mxrec.save_checkpoint(layer, 7)  # type: ignore[arg-type]
"""


def _install(environment: Environment) -> None:
    if "mxrec" in environment.packages():
        environment.pip("uninstall", "--yes", "mxrec")
    environment.install(wheel(), PATH=str(environment.python.parent))


def _beside(version: str) -> str:
    environment = Environment.with_tensorflow(version)
    with environment.left_alone():
        _install(environment)
    environment.run("python", "-m", "pip", "check")
    return environment.try_mxrec()


def _types() -> str:
    environment = Environment.with_tensorflow([*TENSORFLOWS][-1])
    _install(environment)
    names = re.findall("^public (.*)", environment.run("python", "-c", _PUBLIC_NAMES), re.MULTILINE)
    program = "import mxrec\n" + "".join(f"reveal_type({name})\n" for name in names) + _MISTAKES
    options = ["--strict", f"--python-executable={environment.python}", f"--cache-dir={os.devnull}"]
    report = environment.run(sys.executable, "-m", "mypy", *options, "-c", program)
    types = re.findall('Revealed type is "(.*)"', report)
    # A function with no annotations, or under a decorator with none, gives one of these.
    vague = re.compile(r"Any$|def \(\*\w*:? ?Any, \*\*\w*:? ?Any\)")
    if untyped := [name for name, type_ in zip(names, types, strict=True) if vague.match(type_)]:
        sys.exit(f"mypy has no type for {', '.join(untyped)}.")
    return f"mypy has the types of {len(names)} public names"


def _alone() -> str:
    with tempfile.TemporaryDirectory() as folder:
        environment = Environment.create(Path(folder), wheel())
        for command in ["python", "-c", "import mxrec"], ["mxrec", "demo"]:
            output = environment.run(*command, status=1)
            if "mxrec needs TensorFlow" not in output.splitlines()[-1]:
                sys.exit(f"Without TensorFlow, {command} says:\n{output}")
        environment.install(f"{wheel()}[tensorflow]")
        return f"asks for TensorFlow, and its extra brings {environment.try_mxrec()}"


if __name__ == "__main__":
    versions = {version: functools.partial(_beside, version) for version in TENSORFLOWS}
    checks.main(__doc__, {**versions, "types": _types, "alone": _alone})
