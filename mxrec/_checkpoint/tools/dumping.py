"""Writes a table's rows to Parquet, CSV or NumPy files, or to a terminal."""

import contextlib
import csv
import dataclasses
import io
import os
import re
import secrets
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from mxrec import errors
from mxrec._base import arguments, progress
from mxrec._checkpoint import arrays, files
from mxrec._checkpoint.tools import rows
from mxrec._checkpoint.tools.keys import Keys

# Columns by name. Every batch of a table has the same ones, and there is at least one batch.
Batches = Iterator[dict[str, np.ndarray]]
_CHUNK_BYTES = 8 << 20
# A spreadsheet would read any other string as a formula, a number, a date or a truth value.
_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_STAYS_TEXT = re.compile(rf"(?!(true|false)\s*$|({_MONTHS})[a-z]*[\W_]*\d)[^\W\d_]", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Dumped:
    """What `dump` did.

    Attributes:
        step: The checkpoint's step.
        rows: How many rows it wrote.
        missing: The keys that were asked for and have no row.
    """

    step: int
    rows: int
    missing: list[Any]


def dump(path: str, table: str, step: int | None, keys: Keys | None, output: str | None) -> Dumped:
    write = _writer_for(output) if output else None
    chain = rows.chain_at(path, step)
    saved, counts, found = chain[-1].manifest, [], []
    names = rows.table_names(saved)
    [table] = arguments.table_names([table], names, "The checkpoint")
    stored = rows.StoredRows(chain, names.index(table))

    def batches(end: contextlib.ExitStack) -> Batches:
        current = stored.current(end)
        # Scores age by the newest clock, and the newest checkpoint says which columns there are.
        newest = next(rows.StoredRows(chain[-1:], stored.number).scan("score_clock", "string_keys"))
        for piece, span in stored.pieces():
            chosen = current[span]
            if keys is not None:
                chosen = chosen & arrays.is_among(piece["keys"], keys.candidates)
                found.append(piece["keys"][chosen])
            batch = _columns(piece, slice(None) if chosen.all() else chosen, newest)
            counts.append(len(batch["key"]))
            yield batch
        if keys is not None:
            missing.extend(keys.settle(np.concatenate(found))[1])

    missing: list[Any] = []
    with contextlib.ExitStack() as end:
        if output and write:
            end.enter_context(progress.shown("Dumping", "bytes"))
            with _replacing(output) as file:
                write(file, batches(end))
        else:
            _show(batches(end))
    return Dumped(saved.step, sum(counts), missing)


def _columns(piece: arrays.Piece, chosen: Any, newest: arrays.Piece) -> dict[str, np.ndarray]:
    keys = piece["keys"][chosen]
    columns = {"key": keys, "row": arrays.values_of(piece)[chosen].astype(np.float32, copy=False)}
    if "string_keys" in newest:
        strings = map((arrays.strings_of(piece) or {}).get, keys.tolist())
        columns["string"] = np.array([arrays.as_text(each) for each in strings], object)
    if "score_clock" in newest:
        scores = piece["scores"][chosen] if "scores" in piece else np.zeros(len(keys), np.int64)
        columns["score"] = arrays.usage_of(scores, newest["score_clock"])
    return columns


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[Any]:
    """A dump that fails leaves an earlier file as it was."""
    draft = f"{path}.{secrets.token_hex(4)}.partial"
    try:
        with files.writing(draft, durable=False) as file:
            yield file
        files.rename(draft, path)
    except BaseException as error:
        with contextlib.suppress(errors.OpError):
            files.remove(draft)
        if isinstance(error, errors.OpError) and draft in error.message:
            raise type(error)(None, None, error.message.replace(draft, path)) from error
        raise


def _writer_for(path: str) -> Callable[[Any, Batches], None]:
    writers = {
        ".parquet": _write_parquet,
        ".csv": _write_csv,
        ".npz": _write_npz,
        ".npy": _write_npy,
    }
    if (ending := os.path.splitext(path)[1].lower()) not in writers:
        raise ValueError(f"The output's name must end in one of {list(writers)}. Received: {path}")
    return writers[ending]


def _write_parquet(file: Any, batches: Batches) -> None:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise ImportError(
            "Parquet needs the extra `parquet`: pip install 'mxrec[parquet]'"
        ) from error

    def column(values: np.ndarray) -> Any:
        if values.ndim == 2:
            return pyarrow.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
        return pyarrow.array(values, pyarrow.string() if values.dtype == object else None)

    with contextlib.ExitStack() as end:
        writer = None
        for batch in batches:
            group = pyarrow.table({name: column(values) for name, values in batch.items()})
            # Trained values neither repeat nor compress.
            options = {"use_dictionary": False, "compression": "none", "write_statistics": ["key"]}
            writer = writer or end.enter_context(
                pyarrow.parquet.ParquetWriter(file, group.schema, **options)
            )
            if len(group):
                writer.write_table(group)


def _cells(batches: Batches, text: Callable[[str], str]) -> Iterator[list[str]]:
    """Yields the header, and then a line for each key. Nine digits give a float32 back exactly."""
    for number, batch in enumerate(batches):
        if number == 0:
            yield list(batch)
        template = f"[{', '.join(['%.9g'] * batch['row'].shape[1])}]"
        forms: dict[str, Callable[[Any], str]] = {
            "row": lambda row, template=template: template % tuple(row.tolist()),  # type: ignore[misc]
            "string": lambda string: "" if string is None else text(string),
        }
        columns = (map(forms.get(name, str), values) for name, values in batch.items())
        yield from map(list, zip(*columns, strict=True))


def _write_csv(file: Any, batches: Batches) -> None:
    line = io.StringIO()
    writer = csv.writer(line, quoting=csv.QUOTE_ALL)
    file.write("\ufeff".encode())  # Without this mark, Excel does not read UTF-8.
    for cells in _cells(batches, lambda x: x if _STAYS_TEXT.match(x) else f"'{x}"):
        writer.writerow(cells)
        file.write(line.getvalue().encode())
        line.seek(0)
        line.truncate()


def _show(batches: Batches) -> None:
    # `repr` keeps a string from driving the terminal.
    for cells in _cells(batches, repr):
        print(*cells, sep="\t")


class _Spool:
    """Keeps batches in a temporary file, since NumPy's formats start with each array's size."""

    def __init__(self, end: contextlib.ExitStack, batches: Batches) -> None:
        self._file, self._sizes, width = end.enter_context(tempfile.TemporaryFile()), [], 1  # noqa: SIM115
        for batch in batches:
            if "string" in batch:
                strings = [(each or "").encode() for each in batch["string"]]
                lengths = np.array(list(map(len, strings)), np.int64)
                width = max(width, max(map(len, filter(None, batch["string"])), default=1))
                batch = {**batch, "string": lengths, "text": np.frombuffer(b"".join(strings), "u1")}
            self._sizes.append(len(batch["key"]))
            for values in batch.values():
                np.save(self._file, values)
        self._names = list(batch)
        self.fields = [
            (name, f"<U{width}" if name == "string" else values.dtype, values.shape[1:])
            for name, values in batch.items()
            if name != "text"
        ]

    def write(self, file: Any, dtype: np.dtype, name: str | None = None) -> None:
        """Writes one column as a .npy file or, without a name, all as one array of records."""
        descr = np.lib.format.dtype_to_descr(dtype.base)
        header = {"descr": descr, "fortran_order": False, "shape": (sum(self._sizes), *dtype.shape)}
        np.lib.format.write_array_header_1_0(file, header)
        self._file.seek(0)
        step = 1 + _CHUNK_BYTES // dtype.itemsize
        for size in self._sizes:
            batch = {each: np.load(self._file) for each in self._names}
            if "text" in batch and name in (None, "string"):
                strings = arrays.split_strings(batch["text"], batch["string"])
                batch["string"] = np.array([each.decode() for each in strings], object)
            for start in range(0, size, step):
                chunk = np.empty(min(step, size - start), dtype)
                for field in dtype.names or [name]:
                    (chunk if name else chunk[field])[...] = batch[field][start : start + step]  # type: ignore[index]
                file.write(chunk.tobytes())


def _write_npy(file: Any, batches: Batches) -> None:
    with contextlib.ExitStack() as end:
        spool = _Spool(end, batches)
        spool.write(file, np.dtype(spool.fields))


def _write_npz(file: Any, batches: Batches) -> None:
    with contextlib.ExitStack() as end, zipfile.ZipFile(file, "w") as archive:
        spool = _Spool(end, batches)
        for name, dtype, shape in spool.fields:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                spool.write(member, np.dtype((dtype, shape)), name)
