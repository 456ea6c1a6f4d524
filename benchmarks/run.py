"""Runs the benchmarks, and prints their results as Markdown."""

import argparse
import contextlib
import importlib
import os
import pkgutil
import re
from pathlib import Path

from benchmarks import suites
from benchmarks.peers import Worker
from benchmarks.race import Settings

_SUITES = [module.name for module in pkgutil.iter_modules(suites.__path__)]


def _describe_machine(settings: Settings) -> None:
    cpu = Path("/proc/cpuinfo").read_text()
    model = next(iter(re.findall(r"model name\s*: (.*)", cpu)), os.uname().machine)
    vectors = next((name for name in ("avx512f", "avx2") if name in cpu), "baseline vectors")
    print(f"{model} with {vectors}, {settings.threads} threads.")
    with contextlib.ExitStack() as stack:
        names = "ours", "stock_tensorflow", "pytorch", "tfra"
        workers = [stack.enter_context(Worker(name, 1)) for name in names]
        print("; ".join(worker.ask("version") for worker in workers))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"`all`, or some of {_SUITES}; default: peers"
    )
    parser.add_argument("--only", default="", help="run only the jobs whose name holds this text")
    parser.add_argument("--threads", type=int, default=Settings.threads)
    parser.add_argument("--chart", type=Path, metavar="SVG", help="draw the ratios into this file")
    parser.add_argument("--movielens", type=Path, metavar="DIR", help="MovieLens's CSV files")
    parser.add_argument("--loads", type=int, default=Settings.loads)
    parser.add_argument("--rounds", type=int, default=Settings.rounds)
    parser.add_argument("--shrink", type=int, default=1, help="divide table sizes, for a trial")
    options = vars(parser.parse_args())
    names = options.pop("suites") or ["peers"]
    names = _SUITES if names == ["all"] else names
    if unknown := set(names) - set(_SUITES):
        parser.error(f"there is no suite {unknown.pop()!r}; choose from {_SUITES}")
    settings = Settings(**options)
    if "peers" in names and not settings.only:
        _describe_machine(settings)
    for name in names:
        importlib.import_module(f"benchmarks.suites.{name}").run(settings)


if __name__ == "__main__":
    main()
