"""A rank's trace file. docs/formats.md describes the format."""

import collections
import dataclasses
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec

from mxrec._comm.pairwise import Exchange

FORMAT = "mxrec trace"
VERSION = 1
# For all ranks of a recording together.
MAX_BYTES = 2**30
_TASK_IDS = 2**16
_END_BYTES = 32
_BLOCK_BYTES = 2**16
# An exchange of 10,000 ranks takes about a quarter of this.
_MOST_LINE_BYTES = 4 * 2**20
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_Positive = Annotated[int, msgspec.Meta(ge=1, le=2**63 - 1)]
_Curve = Annotated[list[tuple[_Positive, _Positive]], msgspec.Meta(min_length=1)]
_FILE_NAME = re.compile(r"rank-([0-9]+)\.jsonl")


def path_of(directory: Path, rank: int) -> Path:
    return directory / f"rank-{rank}.jsonl"


def find(directory: Path) -> dict[int, Path]:
    """The traces in a directory, by the rank in their names."""
    matches = ((_FILE_NAME.fullmatch(path.name), path) for path in sorted(directory.iterdir()))
    return {int(match[1]): path for match, path in matches if match}


@dataclasses.dataclass(frozen=True)
class Header:
    run: str  # the same in all files of one recording
    rank: _Count
    transports: list[str]  # to each rank
    probe: dict[str, _Curve]  # bytes and nanoseconds, by transport


class Entry(NamedTuple):
    """An exchange as it is stored."""

    op: str
    iteration: _Count
    first_wait_ns: _Count
    last_wait_ns: _Count
    # Each is: peer, sent (1) or received (0), stream, task, bytes, wait ns, transit ns.
    transfers: list[tuple[_Count, Literal[0, 1], _Count, _Count, _Count, _Count, _Count]]


class _End(msgspec.Struct):
    end: str


_decode = msgspec.json.Decoder(Entry | _End).decode


class Writer:
    """Hands each exchange to the system at once, so that a crash loses at most one."""

    def __init__(self, path: Path, header: Header) -> None:
        self._rank, self._ranks = header.rank, len(header.transports)
        self._room = MAX_BYTES // self._ranks - _END_BYTES
        self._tasks: collections.Counter[int] = collections.Counter()
        self._file = path.open("wb")
        self._write({"format": FORMAT, "version": VERSION, **dataclasses.asdict(header)})

    def add(self, exchange: Exchange) -> bool:
        """Returns False, and writes nothing, if this rank's share of the size limit is used up."""
        rows = []
        for peer, sent, *figures in exchange.transfers:
            source, target = (self._rank, peer) if sent else (peer, self._rank)
            stream = source * self._ranks + target
            task = self._tasks[stream]
            self._tasks[stream] = (task + 1) % _TASK_IDS
            rows.append([peer, int(sent), stream, task, *figures])
        return self._write([*exchange[:-1], rows])

    def close(self, end: str | None) -> None:
        """Ends the file with "done" or "limit". Without an end, it reads as cut short."""
        with self._file:
            if end:
                self._room = _END_BYTES
                self._write({"end": end})

    def _write(self, value: object) -> bool:
        line = _encode(value).encode() + b"\n"
        if len(line) > self._room:
            return False
        self._room -= len(line)
        self._file.write(line)
        self._file.flush()
        return True


_encode = json.JSONEncoder(separators=(",", ":")).encode


class Reader:
    """Reads a trace in blocks, and keeps no file open between them: there may be thousands.

    A malformed line raises `ValueError`, naming the file.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.exchanges = 0  # read so far
        self.end: str | None = None  # stays None in a trace that was cut short
        self._lines = filter(bytes.strip, self._read_lines())
        self.header = self._parse_header(next(self._lines, b""))

    def __iter__(self) -> Iterator[Entry]:
        for line in self._lines:
            try:
                entry, ranks = _decode(line), len(self.header.transports)
                if self.end is not None or any(
                    x[0] >= ranks for x in getattr(entry, "transfers", ())
                ):
                    raise msgspec.ValidationError
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                number = self._line
                # A cut leaves part of a line at the end, to which an editor may add a newline.
                is_part = self.end is None and not isinstance(error, msgspec.ValidationError)
                if not line.endswith(b"\n") or (is_part and next(self._lines, None) is None):
                    return
                raise ValueError(f"{self.path}: line {number} is malformed") from None
            if isinstance(entry, _End):
                self.end = entry.end
            else:
                self.exchanges += 1
                yield entry

    def _read_lines(self) -> Iterator[bytes]:
        self._line = position = 0
        while True:
            with self.path.open("rb") as file:
                file.seek(position)
                block = file.read(_BLOCK_BYTES) + (rest := file.readline(_MOST_LINE_BYTES))
                position = file.tell()
            if not block:
                return
            if len(rest) == _MOST_LINE_BYTES:
                raise ValueError(
                    f"{self.path}: a line is longer than the limit of {_MOST_LINE_BYTES >> 20} MiB"
                )
            for line in io.BytesIO(block):
                self._line += 1
                yield line

    def _parse_header(self, line: bytes) -> Header:
        if not line:
            raise ValueError(f"{self.path}: the file is empty")
        try:
            fields = json.loads(line)
            if fields["format"] != FORMAT:
                raise ValueError
            if (version := fields["version"]) == VERSION:
                header = msgspec.convert(fields, Header)
                if header.rank >= len(header.transports):
                    raise ValueError
                return header
        except (ValueError, TypeError, KeyError, RecursionError, msgspec.DecodeError):
            raise ValueError(f"{self.path}: its first line is not the header of a trace") from None
        raise ValueError(
            f"{self.path}: the trace has version {version!r}, and this mxrec reads {VERSION}"
        )
