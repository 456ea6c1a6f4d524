"""Draws the README's chart: how many times as fast as each peer, on a logarithmic scale."""

import html
import math
import statistics
from pathlib import Path

from benchmarks import report
from benchmarks.race import Timing, fastest

_LEFT, _WIDTH, _TOP, _ROW = 400, 360, 44, 22
_LEAST, _MOST = 0.5, 40


def _x(ratio: float) -> float:
    return _LEFT + _WIDTH * math.log(min(max(ratio, _LEAST), _MOST) / _LEAST, _MOST / _LEAST)


def _text(x: float, y: float, words: str, anchor: str) -> str:
    plain = html.escape(words.replace("`", ""))
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{plain}</text>'


def write(path: Path, results: dict[str, list[list[Timing]]]) -> None:
    """Each bar is the lower of a job's ratios over its kinds of ids, to the peer's fastest way."""
    bars = [
        (
            f"{job} vs {label}",
            min(statistics.median(fastest(each, label).ratios(each[0])) for each in by_ids),
        )
        for job, by_ids in results.items()
        for label in dict.fromkeys(peer.entry.label for peer in by_ids[0][1:])
        if not label.startswith("floor")
    ]
    bottom = _TOP + _ROW * len(bars)
    parts = [_text(12, 20, "mxrec's speed as a multiple of the peer's (log scale)", "start")]
    for tick in (1, 2, 5, 10, 20):
        parts.append(f'<path d="M{_x(tick):.0f} {_TOP - 6}V{bottom}" stroke="#ccc"/>')
        parts.append(_text(_x(tick), bottom + 16, f"{tick}x", "middle"))
    for row, (label, ratio) in enumerate(bars):
        y, (start, end) = _TOP + _ROW * row, sorted((_x(1), _x(ratio)))
        colour = "#2b6cb0" if ratio >= 1 else "#c05621"
        parts.append(
            f'<path d="M{start:.1f} {y + 7}H{end:.1f}" stroke="{colour}" stroke-width="14"/>'
        )
        parts += [
            _text(_LEFT, y + 12, label, "end"),
            _text(end + 5, y + 12, report.figure(ratio), "start"),
        ]
    size = f'width="{_LEFT + _WIDTH + 40}" height="{bottom + 28}"'
    path.write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">\n'
        f'<rect {size} fill="white"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )
