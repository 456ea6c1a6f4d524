"""Writes a launcher script for the Bazel version in .bazelversion, and installs GoogleTest.

A matching Bazel on PATH is used as it is. Otherwise conda-forge's build is installed.
"""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from tools import conda_forge

VERSION = (Path(__file__).resolve().parents[1] / ".bazelversion").read_text().strip()


def _on_path() -> str | None:
    bazel = shutil.which("bazel")
    if bazel is None:
        return None
    answer = subprocess.run([bazel, "--version"], capture_output=True, text=True, check=False)
    return bazel if answer.stdout.startswith(f"bazel {VERSION}") else None


def _command() -> str:
    if bazel := _on_path():
        return f"exec {shlex.quote(bazel)}"
    prefix = conda_forge.prefix_of("bazel", VERSION)
    # This build's helper programs find their libraries only when unpacked inside its prefix.
    command = [str(prefix / "bin/bazel-real"), f"--output_user_root={prefix / 'share/bazel'}"]
    return f"JAVA_HOME={shlex.quote(str(prefix / 'lib/jvm'))} exec {shlex.join(command)}"


if __name__ == "__main__":
    conda_forge.prefix_of(*conda_forge.GOOGLETEST)
    launcher = Path(sys.argv[1])
    launcher.write_text(f'#!/bin/sh\n{_command()} "$@"\n')
    launcher.chmod(0o755)
