"""The report as one HTML page, with no script and nothing to fetch."""

import html
from collections.abc import Iterator, Sequence

from mxrec.profiler import _advice, _heat_map, _table
from mxrec.profiler._analysis import Analysis, Op
from mxrec.profiler._text import figure, percent, printable

_MOST_MAPS = 8
_MOST_OPS = 500
_MOST_RANKS = 16
_MOST_WARNINGS = 20

_HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Communication profile</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1d2329; background: #fff;
       max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.5rem } h2 { font-size: 1.15rem; margin: 2rem 0 .5rem }
.verdict, .warning { border-left: 4px solid #29527a; background: #f2f6fa;
                     margin: .5rem 0; padding: .5rem .8rem }
.warning { border-color: #b97800; background: #fff8e6 }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .6rem; text-align: right; vertical-align: top; white-space: nowrap;
         border-bottom: 1px solid #dde2e7 }
.text { text-align: left } td.text:first-child { white-space: normal; min-width: 12rem }
figure { margin: 0 0 1rem } figcaption, .note { font-size: 13px; color: #56606a }
.scale { display: inline-block; width: 12rem; height: .7rem; border: 1px solid #c5ccd3 }
summary { cursor: pointer; padding: .2rem 0 }
svg { max-width: 100%; font-size: 12px; text-anchor: middle }
svg text { dominant-baseline: central; pointer-events: none; fill: #56606a }
svg .row { text-anchor: end } svg .light { fill: #fff } svg .dark { fill: #000 }
svg .empty { fill: #e6e8eb } svg .slow { fill: none; stroke: #000; stroke-width: 2 }
</style>
<h1>Communication profile</h1>"""

_KEY = (
    "Share: of the op's transit time. GB/s, Use (of the standard bandwidth) and Large (packets) "
    "are means over links. A dash means unknown."
)


def render(analysis: Analysis) -> str:
    return "\n".join(_parts(analysis)) + "\n"


def _parts(analysis: Analysis) -> Iterator[str]:
    yield _HEAD
    for headline, detail, _ in _advice.verdict(analysis):
        yield f'<p class="verdict"><strong>{_text(headline)}</strong> {_text(detail)}</p>'
    for warning in analysis.warnings[:_MOST_WARNINGS]:
        yield f'<p class="warning">{_text(warning)}</p>'
    yield _rest(len(analysis.warnings) - _MOST_WARNINGS, "warnings")

    yield "<h2>Bandwidth over all ops</h2>"
    yield _heat_map.render(analysis.total)
    yield _advice_list(analysis.total)
    if analysis.ranks:
        yield "<h2>Waiting, least first</h2>"
        yield _waits(analysis)

    ops = analysis.longest_ops()
    yield "<h2>Ops, longest first</h2>"
    listed = [analysis.total, *ops[:_MOST_OPS]]
    rows = [_table.row(op, transport) for op in listed for transport in op.transports]
    yield _grid(_table.HEADINGS, rows, _table.TEXT_COLUMNS)
    yield f'<p class="note">{_KEY}</p>'
    yield _rest(len(ops) - _MOST_OPS, "ops")

    yield "<h2>Bandwidth of the longest ops</h2>"
    for op in ops[:_MOST_MAPS]:
        yield f"<details><summary>{_text(op.name)}</summary>"
        yield f"{_heat_map.render(op)}{_advice_list(op)}</details>"
    yield "</html>"


def _advice_list(op: Op) -> str:
    items = []
    for transport in op.transports:
        if advice := _advice.for_mean(op, transport):
            items.append(f"{transport.name}: {advice}")
        if (link := transport.slowest_link) and (advice := _advice.for_slowest_link(op, transport)):
            items.append(f"{transport.name}, slow link {link.src}-{link.dst}: {advice}")
    return f"<ul>{''.join(f'<li>{_text(item)}</li>' for item in items)}</ul>"


def _waits(analysis: Analysis) -> str:
    ranks = sorted(analysis.ranks, key=lambda times: times.wait_ms)
    if len(ranks) > _MOST_RANKS:
        ranks[_MOST_RANKS // 2 : -_MOST_RANKS // 2] = []
    rows = [
        [
            f"{times.rank}{' (slow)' * (times.rank == analysis.slow_rank)}",
            *map(figure, (times.wait_ms, times.transit_ms)),
            *map(percent, (times.wait_ratio, times.first_wait_ratio)),
        ]
        for times in ranks
    ]
    headings = "Rank", "Wait, ms", "Transit, ms", "Wait ratio", "Before the first transfer"
    return _grid(headings, rows, ()) + _rest(len(analysis.ranks) - len(ranks), "ranks in between")


def _grid(headings: Sequence[str], rows: list[list[str]], text_columns: Sequence[int]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        starts = (f'{tag} class="text"' if at in text_columns else tag for at in range(len(cells)))
        pairs = zip(starts, cells, strict=True)
        return f"<tr>{''.join(f'<{start}>{_text(cell)}</{tag}>' for start, cell in pairs)}</tr>\n"

    body = "".join(line("td", row) for row in rows)
    return f'<div class="scroll"><table>{line("th", headings)}{body}</table></div>'


def _rest(count: int, what: str) -> str:
    return f'<p class="note">--json lists {count:,} more {what}.</p>' if count > 0 else ""


def _text(text: str) -> str:
    return html.escape(printable(text))
