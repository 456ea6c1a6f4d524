"""Reads named columns from a CSV file, as people and spreadsheets save one."""

import csv
import itertools
import operator
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TextIO

# The largest MovieLens file, the ratings.csv of ml-latest, is under 1 GiB.
MAX_BYTES = 2 * 2**30
_MAX_HEADER_LINE = 100
_SEPARATORS = ",;\t"


def read(path: Path, columns: Sequence[str], take_row: Callable[..., None]) -> None:
    """Calls `take_row` with each row's cells in `columns`, of which there are two or more.

    Raises:
        OSError: If the file cannot be opened.
        ValueError: For a fault in the file, or from `take_row`, with the file and line added.
    """
    if (size := path.stat().st_size) > MAX_BYTES:
        raise ValueError(f"{path}: {size:,} bytes is over the limit of {MAX_BYTES // 2**30} GiB")
    # The columns that matter are ASCII, so a title in another encoding need not stop the reading.
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        header_line, separator, header = _find_header(path, file, columns)
        places = [header.index(_plain(column)) for column in columns]
        pick, shortest, longest = operator.itemgetter(*places), max(places) + 1, len(header)
        rows = csv.reader(file, delimiter=separator, skipinitialspace=True)
        line = header_line + 1
        try:
            for row in rows:
                last_line = header_line + rows.line_num
                if last_line > line and any(_holds_rows(cell, separator) for cell in row):
                    raise ValueError("a quote is not closed on this line")
                if "".join(row).strip():
                    if len(row) < shortest or "".join(row[longest:]).strip():
                        raise ValueError(
                            f"the header has {longest} columns but this row has {len(row)}; give "
                            f"each column one value, in quotes if it contains {separator!r}"
                        )
                    take_row(*pick(row))
                line = last_line + 1
        except csv.Error as error:
            raise ValueError(f"{path}, line {line}: {error}; is a quote left open?") from None
        except ValueError as error:
            raise ValueError(f"{path}, line {line}: {error}") from None


def _find_header(path: Path, file: TextIO, columns: Sequence[str]) -> tuple[int, str, list[str]]:
    """The number, separator and names of the first line that names every column."""
    nearest_line, fewest_missing = 0, list(columns)
    for line, text in enumerate(itertools.islice(file, _MAX_HEADER_LINE), 1):
        start = text[: csv.field_size_limit()]
        for separator in _SEPARATORS:
            cells = next(csv.reader([start], delimiter=separator, skipinitialspace=True))
            names = [_plain(cell) for cell in cells]
            missing = [column for column in columns if _plain(column) not in names]
            if not missing:
                for column in columns:
                    if names.count(_plain(column)) > 1:
                        raise ValueError(f"{path}, line {line}: two columns are named {column}")
                # A separator at the end of the header adds no column.
                while not cells[-1].strip():
                    cells.pop()
                return line, separator, names[: len(cells)]
            if len(missing) < len(fewest_missing):
                nearest_line, fewest_missing = line, missing
    if nearest_line:
        raise ValueError(
            f"{path}, line {nearest_line}: the header lacks {' and '.join(fewest_missing)}"
        )
    raise ValueError(
        f"{path}: no header with {', '.join(columns)} in the first {_MAX_HEADER_LINE} lines; "
        "the file must be UTF-8 text, separated by commas, semicolons or tabs"
    )


def _holds_rows(cell: str, separator: str) -> bool:
    """Tells a cell with a line break from one whose open quote has swallowed the rows below."""
    return any(separator in text for text in cell.splitlines()[1:])


def _plain(name: str) -> str:
    """Makes "userId", "User ID" and "user_id" equal."""
    return re.sub(r"[\s_-]", "", name).casefold()
