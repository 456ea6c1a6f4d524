"""Installs a program from conda-forge, with no conda on the machine, and prints its prefix."""

import asyncio
import os
import sys
from pathlib import Path

# The C++ tests link this with the system's libstdc++. This release needs that of GCC 11, as the
# core does, while conda-forge's builds of 1.17 can need a newer one.
GOOGLETEST = ("gtest", "1.15.2")


async def _install(specs: list[str], prefix: Path) -> None:
    import rattler

    packages = await rattler.solve(
        ["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(packages, target_prefix=prefix, show_progress=False)


def path_of(name: str, version: str, *others: str) -> Path:
    """Where `prefix_of` installs a program. This installs nothing, and so needs no rattler."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "mxrec" / "-".join([name, version, *others]).replace("==", "-")


def prefix_of(name: str, version: str, *others: str) -> Path:
    """A program is installed once, into the user's cache folder.

    Each of `others`, as name==version, is installed with it.
    """
    prefix = path_of(name, version, *others)
    complete = prefix / ".complete"
    if not complete.exists():
        print(f"Installing {name} {version} into {prefix}", file=sys.stderr)
        asyncio.run(_install([f"{name}=={version}", *others], prefix))
        complete.touch()
    return prefix


if __name__ == "__main__":
    print(prefix_of(*sys.argv[1:]))
