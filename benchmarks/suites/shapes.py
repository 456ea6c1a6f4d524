"""One change at a time from workload A, to show up any cliff."""

import dataclasses
import functools
import statistics
from collections.abc import Callable

from benchmarks import report
from benchmarks.peers import Worker
from benchmarks.race import Settings
from benchmarks.workloads import Workload

_SMALLER = Workload(rows=2_000_000)
# Each case: the workload, the ids, and what else differs.
_CASES: dict[str, tuple[Workload, str, dict[str, str]]] = {
    "Workload A, 2,000,000 keys": (_SMALLER, "uniform", {}),
    **{
        f"dim {dim}": (dataclasses.replace(_SMALLER, dim=dim), "uniform", {})
        for dim in (8, 16, 100, 128, 256)
    },
    "Bags of 1": (dataclasses.replace(_SMALLER, bags=131_072, width=1), "uniform", {}),
    "Very uneven bags": (_SMALLER, "uniform", {"bags": "uneven"}),
    "One key is half the batch": (_SMALLER, "half one key", {}),
    "Sequential keys": (dataclasses.replace(_SMALLER, key_stride=1), "uniform", {}),
    "Keys 2^32 apart": (dataclasses.replace(_SMALLER, key_stride=2**32), "uniform", {}),
    "AVX2 forced": (_SMALLER, "uniform", {"MXREC_ISA": "avx2"}),
    "SSE2 forced": (_SMALLER, "uniform", {"MXREC_ISA": "baseline"}),
    "1 thread": (_SMALLER, "uniform", {"threads": "1"}),
    "Batch of 1": (dataclasses.replace(_SMALLER, bags=1), "uniform", {}),
    "40,000,000 keys, dim 16": (Workload(rows=40_000_000, dim=16), "uniform", {}),
}


def _measure(name: str, settings: Settings) -> list[float]:
    workload, ids, changes = _CASES[name]
    workload = dataclasses.replace(workload, rows=workload.rows // settings.shrink)
    environment = {name: value for name, value in changes.items() if name.startswith("MXREC")}
    options = {"workload": dataclasses.asdict(workload), "ids": ids, "uneven": "bags" in changes}
    with Worker("ours", int(changes.get("threads", settings.threads)), **environment) as worker:
        return worker.ask("measure", "lookup_and_step", options)


def _growth(settings: Settings) -> list[float]:
    with Worker("ours", settings.threads) as worker:
        times = worker.ask("measure", "fill_times", {"shrink": settings.shrink})
    return [statistics.median(times), max(times)]


def _spreads(measure: Callable[[], list[float]], settings: Settings) -> list[str]:
    loads = [measure() for _ in range(settings.loads)]
    return [report.spread(column) for column in zip(*loads, strict=True)]


def run(settings: Settings) -> None:
    rows = (
        [name, *_spreads(functools.partial(_measure, name, settings), settings)]
        for name in _CASES
        if settings.only.lower() in name.lower()
    )
    report.table("Other shapes", ("Case", "Lookup and sum, ms", "Adagrad step, ms"), rows)
    growth = _spreads(functools.partial(_growth, settings), settings)
    report.table("While the index grows", ("Median step, ms", "Slowest step, ms"), [growth])
