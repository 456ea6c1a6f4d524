"""Reads a file of keys, as people and spreadsheets save one."""

import csv
import io
import re
from collections.abc import Iterator

from mxrec._checkpoint import files
from mxrec._checkpoint.tools.keys import MOST_KEYS, Keys, Text, is_integer, refuse_rounded

MOST_BYTES = 128 << 20
# A title and a header are looked for in this many rows that are not empty.
_MOST_HEADINGS = 5
_SEPARATORS = ",;\t"
_ID_COLUMN = re.compile(r"(?i:(.*[\s_-]|user|item)?(key|id|string)s?)|.*[a-z]I[dD]s?")


def read(path: str, table: str) -> Keys:
    if (found := files.status(path)) is None or found.is_folder:
        raise ValueError(f"There is no file {path}.")
    with files.reading(path) as file:
        data = file.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES or data.count(b"\n") > 2 * MOST_KEYS:
        raise ValueError(
            f"{path} is beyond the limit of {MOST_KEYS:,} keys in {MOST_BYTES >> 20} MiB."
        )
    try:
        if "\0" in (text := data.decode("utf-8-sig")):
            raise UnicodeError
        return _parse(text, table)
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.") from None
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None


def _rows(text: str, separator: str, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    """Yields the line number and the cells of each row that is not empty."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, strict=strict)
    for row in reader:
        if "".join(row).strip(f" {_SEPARATORS}"):
            yield reader.line_num, row


def _key_column(cells: list[str], table: str) -> int | None:
    """Returns the column of the keys, if these cells are a header."""
    names, stem = [cell.strip() for cell in cells], table.casefold().removesuffix("s")
    for exact in "key", "string":
        if exact in (folded := [name.casefold() for name in names]):
            return folded.index(exact)
    found = [
        place
        for place, name in enumerate(names)
        if _ID_COLUMN.fullmatch(name) or name.casefold().removesuffix("s") == stem
    ]
    own = found if len(found) < 2 else [i for i in found if names[i].casefold().startswith(stem)]
    if found and len(own) != 1:
        raise ValueError(
            f"any of {[names[i] for i in found]} may hold the keys. Name that one `key`."
        )
    return own[0] if own else None


def _parse(text: str, table: str) -> Keys:
    for separator in _SEPARATORS:
        top = zip(range(_MOST_HEADINGS), _rows(text, separator, strict=False), strict=False)
        for _, (line, cells) in top:
            has_columns = sum(bool(cell.strip()) for cell in cells) > 1
            if has_columns and (column := _key_column(cells, table)) is not None:
                below = (row for number, row in _rows(text, separator) if number > line)
                return Keys(Text(x) for row in below for x in row[column : column + 1] if x.strip())
    return _single_column(text, table)


def _single_column(text: str, table: str) -> Keys:
    rows = []
    for line, row in _rows(text, ","):
        refuse_rounded(",".join(row).rstrip(_SEPARATORS))  # It may have a decimal comma.
        cells = [cell.rstrip(";\t") for cell in row if cell.strip(f" {_SEPARATORS}")]
        rows.append((line, cells))
    # The rows above the first integer are headings if all below it are integers too.
    others = [i for i, (_, cells) in enumerate(rows) if not is_integer(cells[0])]
    start = len(others) if others == list(range(len(others))) and len(others) < len(rows) else 0
    start = start if start <= _MOST_HEADINGS else 0
    named = (i for i, (_, x) in enumerate(rows[:_MOST_HEADINGS]) if _key_column(x[:1], table) == 0)
    start = max(start, next(named, -1) + 1)
    headings = [cells[0] for _, cells in rows[:start] if cells[0].strip().casefold() != "key"]
    for line, cells in rows:
        words = re.split(r"[\s;]+", cells[0].strip())
        is_list = len(words) > 1 and is_integer(words[0]) and all(map(is_integer, words))
        if is_list or (
            line >= rows[min(start, len(rows) - 1)][0] and (len(cells) > 1 or "\t" in cells[0])
        ):
            raise ValueError(
                f"line {line} has more than one value. Put each key on a line of its own, in "
                "quotes if it has a comma, or add a header that calls the keys' column `key`."
            )
    return Keys((Text(cells[0]) for _, cells in rows[start:]), headings)
