"""Text in columns, for a terminal."""

import io
from collections.abc import Container, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text


def aligned(rows: Sequence[Sequence[Any]], left: Container[int] = (0,), gap: int = 2) -> str:
    """Lays out text and integers. The columns in `left` are flush left, and the others right."""
    table, output = Table.grid(padding=(0, gap)), io.StringIO()
    for column in range(len(rows[0])):
        table.add_column(justify="left" if column in left else "right", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(f"{cell:,}" if isinstance(cell, int) else cell) for cell in row))
    Console(file=output, width=1 << 16, color_system=None, force_jupyter=False).print(table)
    return "\n".join(map(str.rstrip, output.getvalue().splitlines()))
