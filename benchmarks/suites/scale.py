"""How memory and step time change with the number of keys."""

from benchmarks import report
from benchmarks.peers import Worker
from benchmarks.race import Entry, Settings, race
from benchmarks.workloads import Workload


def _row(keys: int, settings: Settings) -> list[str]:
    with Worker("ours", settings.threads) as worker:
        used = worker.ask("measure", "footprint", {"rows": keys // settings.shrink})
    steps = race([Entry("mxrec", "ours", "step")], Workload(keys), ("uniform", "zipf"), settings)
    figures = [*(timing.median for (timing,) in steps), used["resident"], used["peak"]]
    return [f"{keys:,}", *map(report.figure, figures)]


def run(settings: Settings) -> None:
    report.table(
        "Table size",
        ("Keys", "Step, uniform, ms", "Step, zipf, ms", "Overhead, bytes a key", "At the peak"),
        (_row(keys, settings) for keys in (400_000, 4_000_000)),
    )
