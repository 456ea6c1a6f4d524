"""An op's bandwidth from each rank to each other, as SVG."""

import html
import math
from collections.abc import Iterable, Iterator

from mxrec.profiler._analysis import Op
from mxrec.profiler._matrix import Link
from mxrec.profiler._text import figure, printable

# Past this many ranks, a cell stands for a block of links and shows the slowest.
_MOST_CELLS = 64
_MOST_LABELS = 16
_SIDE = 640
_LARGEST_CELL = 64
_SMALLEST_CELL_WITH_TEXT = 40
_MARGIN = 60
# From no bandwidth to the map's highest, in colours that red-green blindness keeps apart.
_COLOURS = (110, 10, 40), (230, 110, 60), (250, 236, 180), (125, 190, 220)


class _Axis:
    def __init__(self, ranks: Iterable[int]) -> None:
        ordered = sorted(set(ranks))
        self.block = math.ceil(len(ordered) / _MOST_CELLS)
        self.cell_of = {rank: index // self.block for index, rank in enumerate(ordered)}
        self.first_ranks = ordered[:: self.block]
        self.cells = len(self.first_ranks)

    def labels(self, cell: int) -> Iterator[tuple[float, int]]:
        """Positions along the axis, with their ranks."""
        for index in range(0, self.cells, math.ceil(self.cells / _MOST_LABELS)):
            yield _MARGIN + (index + 0.5) * cell, self.first_ranks[index]


def render(op: Op) -> str:
    links = [
        link
        for transport in op.transports
        for link in transport.links
        # A rank's copies to itself are so fast that they would flatten the scale.
        if link.src != link.dst and link.size_mb and link.time_ms
    ]
    if not links:
        return "<p>No data moved between ranks.</p>"
    rows, columns = _Axis(link.src for link in links), _Axis(link.dst for link in links)
    slowest: dict[tuple[int, int], Link] = {}
    for link in links:
        place = rows.cell_of[link.src], columns.cell_of[link.dst]
        if _speed(link) < _speed(slowest.setdefault(place, link)):
            slowest[place] = link
    peak = max(map(_speed, slowest.values()))
    cell = min(_LARGEST_CELL, _SIDE // max(rows.cells, columns.cells))

    parts = list(_frame(rows, columns, cell))
    for (row, column), link in slowest.items():
        parts.append(_cell(link, _MARGIN + column * cell, _MARGIN + row * cell, cell, peak))
    for transport in op.transports:
        if slow := transport.slow_link:
            x, y = (
                _MARGIN + cell * at for at in (columns.cell_of[slow.dst], rows.cell_of[slow.src])
            )
            parts.append(f'<rect class="slow" x="{x}" y="{y}" width="{cell}" height="{cell}"/>')

    width, height = (_MARGIN + axis.cells * cell + 24 for axis in (columns, rows))
    gradient = ",".join(f"rgb{colour}" for colour in _COLOURS)
    note = "An outline marks a slow link. Grey: no data between ranks."
    if rows.block * columns.block > 1:
        note += f" Each cell shows the slowest of {rows.block} by {columns.block} links."
    return (
        f'<figure><svg role="img" aria-label="Bandwidth between ranks" width="{width}" '
        f'viewBox="0 0 {width} {height}">{"".join(parts)}</svg>'
        f'<figcaption>0 <span class="scale" style="background:linear-gradient(90deg,{gradient})">'
        f"</span> {figure(peak)} GB/s<br>{note}</figcaption></figure>"
    )


def _frame(rows: _Axis, columns: _Axis, cell: int) -> Iterator[str]:
    width, height = columns.cells * cell, rows.cells * cell
    yield f'<rect class="empty" x="{_MARGIN}" y="{_MARGIN}" width="{width}" height="{height}"/>'
    yield f'<text x="{_MARGIN + width / 2}" y="22">To rank</text>'
    yield f'<text transform="translate(10 {_MARGIN + height / 2}) rotate(-90)">From rank</text>'
    for x, rank in columns.labels(cell):
        yield f'<text x="{x}" y="{_MARGIN - 12}">{rank}</text>'
    for y, rank in rows.labels(cell):
        yield f'<text class="row" x="{_MARGIN - 6}" y="{y}">{rank}</text>'


def _cell(link: Link, x: int, y: int, side: int, peak: float) -> str:
    share, speed = _speed(link) / peak, figure(_speed(link))
    title = (
        f"{link.src}-{link.dst} {html.escape(printable(link.transport, 40))}: {speed} GB/s, "
        f"{figure(link.size_mb)} MB"
    )
    shape = (
        f'<rect x="{x}" y="{y}" width="{side - 1}" height="{side - 1}" fill="{_colour(share)}">'
        f"<title>{title}</title></rect>"
    )
    if side < _SMALLEST_CELL_WITH_TEXT:
        return shape
    ink = "light" if share < 0.25 else "dark"
    return f'{shape}<text class="{ink}" x="{x + side / 2}" y="{y + side / 2}">{speed}</text>'


def _speed(link: Link) -> float:
    return link.size_mb / link.time_ms


def _colour(share: float) -> str:
    position = share * (len(_COLOURS) - 1)
    index = min(int(position), len(_COLOURS) - 2)
    pairs = zip(_COLOURS[index], _COLOURS[index + 1], strict=True)
    return "#" + bytes(round(low + (high - low) * (position - index)) for low, high in pairs).hex()
