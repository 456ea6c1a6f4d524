"""What weight decay and a regularizer, with their visits to absent rows, add to workload A."""

from benchmarks import report
from benchmarks.peers import measure
from benchmarks.race import Settings

# Two tables of the larger size must fit in memory at once, so its rows are narrower.
_TABLES = (4_000_000, 64), (40_000_000, 16)
_SPANS = [1, 20]


def run(settings: Settings) -> None:
    lines = []
    for rows, dim in _TABLES:
        if settings.only in (size := f"{rows // settings.shrink:,} x {dim}"):
            case = {"rows": rows // settings.shrink, "dim": dim, "spans": _SPANS, "folder": True}
            for option, ids, *ratios in measure("decay", settings.threads, "ratios", **case):
                lines.append([size, option, ids, *map(report.figure, ratios)])
    report.table(
        "Absent rows, as a multiple of the time with no decay. The target is 1.6",
        ("Table", "Option", "Ids", "Step", *(f"Delta after {span}" for span in _SPANS)),
        lines,
    )
