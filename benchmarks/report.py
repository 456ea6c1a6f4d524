"""Prints results as Markdown, ready for docs/performance.md."""

import statistics
from collections.abc import Iterable, Sequence

from benchmarks.race import Timing, fastest


def figure(value: float) -> str:
    """Three significant digits, without an exponent."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}"


def spread(values: Sequence[float]) -> str:
    """The median and the range."""
    return f"{figure(statistics.median(values))} ({figure(min(values))}-{figure(max(values))})"


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n### {title}\n")
    for cells in (header, ["---"] * len(header)):
        print(f"| {' | '.join(cells)} |")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


RACE_HEADER = ("Job", "Ids", "mxrec, ms", "Peer", "Peer, ms", "Ratio (range)", "Target")


def race_rows(job: str, results: list[list[Timing]]) -> Iterable[Sequence[str]]:
    for place in range(1, len(results[0])):
        for timings in results:
            ours, peer = timings[0], timings[place]
            ratios, counts = peer.ratios(ours), peer is fastest(timings, peer.entry.label)
            target, way = peer.target if counts else None, peer.entry.way
            ratio = statistics.median(ratios)
            yield (
                job,
                ours.distribution,
                figure(ours.median),
                peer.entry.label + (f", {way}" if way else "") + ("" if counts else " (slower)"),
                figure(peer.median),
                spread(ratios),
                "" if target is None else f"{target:g}{'' if ratio >= target else ', **missed**'}",
            )
