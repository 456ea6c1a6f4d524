"""Virtual environments that stand for a user's, and those that the wheel's tools keep."""

import contextlib
import dataclasses
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import configure

CACHE = configure.ROOT / ".cache/wheel"

# The wheel has a library for each. Users have either package, so both take part.
TENSORFLOWS = {
    "2.16": "tensorflow",
    "2.17": "tensorflow-cpu",
    "2.18": "tensorflow",
    "2.19": "tensorflow-cpu",
    "2.20": "tensorflow",
    "2.21": "tensorflow-cpu",
    "2.22": "tensorflow",
}


@dataclasses.dataclass(frozen=True)
class Environment:
    folder: Path

    @classmethod
    def create(
        cls, folder: Path, *requirements: str | Path, python: str | Path = sys.executable
    ) -> "Environment":
        subprocess.run([python, "-m", "venv", "--clear", folder], check=True)
        environment = cls(folder)
        environment.install(*requirements)
        return environment

    @classmethod
    def kept(cls, name: str, *requirements: str) -> "Environment":
        """Is made again only when its requirements change."""
        record = CACHE / name / "requirements.txt"
        if not record.exists() or record.read_text().splitlines() != list(requirements):
            print(f"Installing {' '.join(requirements)} into {record.parent}", flush=True)
            cls.create(record.parent, *requirements)
            record.write_text("\n".join(requirements))
        return cls(record.parent)

    @classmethod
    def with_tensorflow(cls, version: str) -> "Environment":
        requirement = f"{TENSORFLOWS[version]}=={version}.*"
        return cls.kept(f"tensorflow-{version}", requirement, configure.NUMPY)

    @property
    def python(self) -> Path:
        return self.folder / "bin/python"

    def pip(self, *arguments: str | Path, **variables: str) -> None:
        command = [self.python, "-m", "pip", "--quiet", *arguments]
        subprocess.run(command, env=os.environ | variables, check=True)

    def install(self, *arguments: str | Path, **variables: str) -> None:
        self.pip("install", "--no-compile", *arguments, **variables)

    def packages(self) -> dict[str, str]:
        """The version of each one installed."""
        listing = subprocess.check_output([self.python, "-I", "-m", "pip", "list", "--format=json"])
        return {p["name"].lower().replace("_", "-"): p["version"] for p in json.loads(listing)}

    def run(self, *command: str | Path, status: int = 0) -> str:
        """Gives a program's output. It runs in an empty folder, with no compiler on the path."""
        with tempfile.TemporaryDirectory() as folder:
            result = subprocess.run(
                command,
                cwd=folder,
                env={"HOME": folder, "PATH": str(self.python.parent)},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                check=False,
            )
        if result.returncode != status:
            sys.exit(f"{result.stdout}\n{command} gave {result.returncode} in {self.folder}.")
        return result.stdout

    @contextlib.contextmanager
    def left_alone(self) -> Iterator[None]:
        """Fails if the block adds, removes or changes any package but mxrec and Keras."""
        before = self.packages()
        yield
        changes = before.items() ^ self.packages().items()
        if changed := {name for name, _ in changes} - {"mxrec", "keras"}:
            sys.exit(f"The install changed {', '.join(sorted(changed))} in {self.folder}.")

    def try_mxrec(self) -> str:
        """Runs the README's example, the trial and the demo, and gives the versions they ran on."""
        readme = (configure.ROOT / "README.md").read_text()
        [example] = re.findall("^```python\n(.*?)^```", readme, re.MULTILINE | re.DOTALL)
        self.run("python", "-I", "-c", example)
        self.run("python", "-I", configure.ROOT / "tools/trial.py")
        self.run("mxrec", "demo", "--epochs=1")
        names = "tensorflow", "tensorflow-cpu", "keras", "numpy"
        packages = self.packages()
        return ", ".join(f"{name} {packages[name]}" for name in names if name in packages)
