"""Reads a file of keys, as people and spreadsheets save one."""

import csv
import io
import itertools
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


def _is_header(cell: str, table: str) -> bool:
    name = cell.strip()
    return bool(_ID_COLUMN.fullmatch(name)) or _stem(name) == _stem(table)


def _stem(name: str) -> str:
    return name.casefold().removesuffix("s")


def _key_column(cells: list[str], table: str) -> int | None:
    """Returns the column of the keys, if these cells are a header. It never guesses among ids."""
    names = [cell.strip().casefold() for cell in cells]
    found = [place for place, cell in enumerate(cells) if _is_header(cell, table)]
    own = {place for place in found if names[place].startswith(_stem(table))}
    own |= set([names.index(name) for name in ("key", "string") if name in names][:1])
    if found and len(own) != 1:
        raise ValueError(
            f"it is not clear which of {cells} has the keys of '{table}'. Name that one `key`, and "
            "leave out other columns of ids."
        )
    return own.pop() if own else None


def _parse(text: str, table: str) -> Keys:
    for separator in _SEPARATORS:
        top = zip(range(_MOST_HEADINGS), _rows(text, separator, strict=False), strict=False)
        for _, (line, cells) in top:
            has_columns = sum(bool(cell.strip()) for cell in cells) > 1
            if has_columns and (column := _key_column(cells, table)) is not None:
                below = (row for number, row in _rows(text, separator) if number > line)
                return Keys(Text(x) for row in below for x in row[column : column + 1] if x.strip())
    return _single_column(text, table)


def _values(text: str) -> Iterator[tuple[int, list[str]]]:
    for line, row in _rows(text, ","):
        refuse_rounded(",".join(row).rstrip(_SEPARATORS))  # It may have a decimal comma.
        yield line, [cell.rstrip(";\t") for cell in row if cell.strip(f" {_SEPARATORS}")]


def _count_headings(text: str, table: str) -> int:
    """Returns how many of the first rows are a title or a header."""
    top = [cells[0] for _, cells in itertools.islice(_values(text), _MOST_HEADINGS + 1)]
    for count, cell in enumerate(top[:_MOST_HEADINGS], 1):
        if is_integer(cell):
            break
        if _is_header(cell, table):
            return count
    if top[:1] == ["0"] and len(top) > 1:  # pandas calls a column 0 if it has no name.
        return 1
    # Words above a column of integers are headings too.
    count = len(list(itertools.takewhile(lambda cell: cell.strip()[:1].isalpha(), top)))
    below = (cells[0] for _, cells in itertools.islice(_values(text), count, None))
    return count if 0 < count < len(top) and all(map(is_integer, below)) else 0


def _single_column(text: str, table: str) -> Keys:
    rows = _values(text)
    above = [cells[0] for _, cells in itertools.islice(rows, _count_headings(text, table))]

    def keys() -> Iterator[Text]:
        for line, (cell, *others) in rows:
            words = re.split(r"[\s;]+", cell.strip())
            if others or "\t" in cell or (len(words) > 1 and all(map(is_integer, words))):
                raise ValueError(
                    f"line {line} has more than one value. Put each key on a line of its own, in "
                    "quotes if it has a comma, or add a header that calls the keys' column `key`."
                )
            yield Text(cell)

    return Keys(keys(), [cell for cell in above if cell.strip().casefold() != "key"])
