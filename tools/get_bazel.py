"""Writes a launcher script for the Bazel version in .bazelversion.

A matching Bazel on PATH is used as it is. Otherwise conda-forge's build is installed once into
the user's cache folder, which needs no conda on the machine.
"""

import asyncio
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

VERSION = (Path(__file__).resolve().parents[1] / ".bazelversion").read_text().strip()


def _on_path() -> str | None:
    bazel = shutil.which("bazel")
    if bazel is None:
        return None
    answer = subprocess.run([bazel, "--version"], capture_output=True, text=True, check=False)
    return bazel if answer.stdout.startswith(f"bazel {VERSION}") else None


async def _install(prefix: Path) -> None:
    import rattler

    packages = await rattler.solve(
        ["conda-forge"], [f"bazel=={VERSION}"], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(packages, target_prefix=prefix, show_progress=False)


def _command() -> str:
    if bazel := _on_path():
        return f"exec {shlex.quote(bazel)}"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    prefix = cache / "mxrec" / f"bazel-{VERSION}"
    complete = prefix / ".complete"
    if not complete.exists():
        print(f"Installing Bazel {VERSION} into {prefix}")
        asyncio.run(_install(prefix))
        complete.touch()
    # This build's helper programs find their libraries only when unpacked inside its prefix.
    command = [str(prefix / "bin/bazel-real"), f"--output_user_root={prefix / 'share/bazel'}"]
    return f"JAVA_HOME={shlex.quote(str(prefix / 'lib/jvm'))} exec {shlex.join(command)}"


if __name__ == "__main__":
    launcher = Path(sys.argv[1])
    launcher.write_text(f'#!/bin/sh\n{_command()} "$@"\n')
    launcher.chmod(0o755)
