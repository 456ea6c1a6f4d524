"""The command line of a set of named checks."""

import argparse
from collections.abc import Callable, Mapping


def main(description: str, checks: Mapping[str, Callable[[], str]]) -> None:
    """A check ends the process if it fails, and else returns what it found."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(checks)} (default: all)")
    names = parser.parse_args().names or list(checks)
    if unknown := [name for name in names if name not in checks]:
        parser.error(f"choose among {', '.join(checks)}, not {unknown[0]!r}")
    for name in names:
        print(f"{name} passed: {checks[name]()}", flush=True)
