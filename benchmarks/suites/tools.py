"""The tools for checkpoints, beside a full restore."""

from benchmarks import report
from benchmarks.peers import measure
from benchmarks.race import Settings

_ROWS = 4_000_000


def _commands(settings: Settings, optimizer: str) -> None:
    rows = _ROWS // settings.shrink
    found = measure(
        "tools", settings.threads, "commands", rows=rows, optimizer=optimizer, folder=True
    )
    restores = [seconds for seconds, _ in next(iter(found.values()))]
    lines = []
    for name, results in found.items():
        seconds, peaks = zip(*results, strict=True)
        ratios = [own / restore for own, restore in zip(seconds, restores, strict=True)]
        memory = report.figure(max(peaks) / 1e6) if max(peaks) else ""
        target = "2 restores, 500 MB" * name.startswith(("`dump", "`erase"))
        lines.append([name, report.spread(seconds), report.spread(ratios), memory, target])
    header = "Work", "Seconds", "In restores", "Peak memory, MB", "Target"
    report.table(f"Tools on {rows:,} keys of dim 64, under {optimizer}", header, lines)


def run(settings: Settings) -> None:
    for optimizer in "adagrad", "sgd":
        if settings.only.lower() in optimizer:
            _commands(settings, optimizer)
