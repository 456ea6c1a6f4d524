"""The report for a terminal: the verdict, then as many ops as fit a screen."""

import textwrap

from mxrec._base.columns import aligned
from mxrec.profiler import _advice, _table
from mxrec.profiler._analysis import Analysis
from mxrec.profiler._text import printable

_COLUMNS = 80
_LINES = 23
_MOST_WARNINGS = 2
_LEAST_ROWS = 3
_TRANSPORT_WIDTH = 8
_LEAST_NAME_WIDTH = 8


def warning_lines(analysis: Analysis) -> list[str]:
    lines = [f"Warning: {printable(text)}" for text in analysis.warnings[:_MOST_WARNINGS]]
    if (more := len(analysis.warnings) - _MOST_WARNINGS) > 0:
        lines.append(f"Warning: {more:,} more; --json lists them.")
    return lines


def render(analysis: Analysis) -> str:
    lines = []
    for headline, detail, _ in _advice.verdict(analysis):
        text = f"{headline} {detail}"
        lines += textwrap.wrap(text, _COLUMNS, subsequent_indent="  ", break_on_hyphens=False)

    # A blank line, the headings and the last line take three more.
    room = max(_LINES - len(lines) - len(warning_lines(analysis)) - 3, _LEAST_ROWS)
    ops = [analysis.total, *analysis.longest_ops()]
    pairs = [(op, transport) for op in ops for transport in op.transports]
    lines += ["", *_align([_table.row(*pair) for pair in pairs[:room]])]
    if len(pairs) > room:
        lines.append(f"... and {len(pairs) - room:,} more rows: see --html FILE or --json.")
    return "\n".join(lines)


def _align(rows: list[list[str]]) -> list[str]:
    rows = [list(_table.HEADINGS), *rows]
    for row in rows:
        row[1] = printable(row[1], _TRANSPORT_WIDTH)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    name_width = max(_COLUMNS - sum(width + 1 for width in widths[1:]), _LEAST_NAME_WIDTH)
    for row in rows:
        row[0] = printable(row[0], name_width)
    widths[0] = max(len(row[0]) for row in rows)
    gap = 2 if sum(widths) + 2 * (len(widths) - 1) <= _COLUMNS else 1
    return aligned(rows, _table.TEXT_COLUMNS, gap).split("\n")
