"""The data files of a checkpoint: blocks of named arrays, each with a checksum."""

import contextlib
import contextvars
import json
import math
import struct
import zlib
from collections.abc import Container, Iterable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Annotated, Any

import msgspec
import numpy as np

from mxrec._base import progress
from mxrec._checkpoint import files
from mxrec._checkpoint.arrays import dtype_of

_WORD = struct.Struct("<I")
_MOST_HEADER_BYTES = 1 << 16
_DTYPES = {"bfloat16", *(np.dtype(code).name for code in "?bhiqBHIQefdFD")}
# A block's header has the type and the shape of each array.
_Header = dict[str, tuple[str, list[Annotated[int, msgspec.Meta(ge=0, lt=2**40)]]]]
# A name in a manifest, which cannot lead out of its folder.
Name = Annotated[str, msgspec.Meta(pattern=r"\A\w[\w.-]*\Z")]


class File(msgspec.Struct, frozen=True):
    """What the manifest knows of a data file."""

    name: Name
    bytes: int
    crc32: int  # the one that ends its last block


class Writer:
    """Adds blocks to an open file. `beside` works out each checksum while the block is written."""

    def __init__(self, path: str, file: Any, beside: Executor) -> None:
        self._path, self._file, self._beside = path, file, beside
        self.written = File(path.rpartition("/")[2], 0, 0)

    def add(self, block: Mapping[str, Any]) -> None:
        parts, before = _encode(block), self.written
        summed = self._beside.submit(_checksum, parts, before.crc32)
        with files.reaching(self._path):
            for part in parts:
                self._file.write(part)
            self._file.write(_WORD.pack(summed.result()))
            files.start_writeback(self._path, self._file, before.bytes)
        size = before.bytes + sum(map(len, parts)) + _WORD.size
        self.written = File(before.name, size, summed.result())


def write(folder: str, name: str, blocks: Iterable[Mapping[str, Any]]) -> File:
    path = f"{folder}/{name}"
    with files.writing(path) as file, ThreadPoolExecutor(1) as beside:
        writer = Writer(path, file, beside)
        for block in blocks:
            writer.add(block)
    return writer.written


def _encode(block: Mapping[str, Any]) -> list[Any]:
    arrays = {name: _view(array) for name, array in block.items()}
    for array in arrays.values():
        if array.dtype.name not in _DTYPES:
            raise TypeError(f"A checkpoint cannot hold a variable of type {array.dtype.name}.")
    header = json.dumps({name: [a.dtype.name, a.shape] for name, a in arrays.items()}).encode()
    contents = (np.ravel(array).view(np.uint8).data for array in arrays.values())
    return [_WORD.pack(len(header)) + header, *contents]


def _view(array: Any) -> np.ndarray:
    """Reads a tensor through a memory view, since its `numpy()` would copy it."""
    return np.asarray(array if isinstance(array, np.ndarray | np.generic) else memoryview(array))


def _checksum(parts: Iterable[bytes], start: int) -> int:
    for part in parts:
        start = zlib.crc32(part, start)
    return start


def read_ahead(items: Iterator[Any]) -> Iterator[Any]:
    """Reads the next block in another thread while the caller works on this one."""
    run: Any = contextvars.copy_context().run  # The context has the progress bar.
    with ThreadPoolExecutor(1) as beside:
        coming = beside.submit(run, next, items, None)
        while (item := coming.result()) is not None:
            coming = beside.submit(run, next, items, None)
            yield item


def check_size(folder: str, described: File) -> int:
    """Returns when the file was last written to."""
    path = f"{folder}/{described.name}"
    if (found := files.required(path)).bytes != described.bytes:
        raise files.damaged(
            path, f"has {found.bytes:,} bytes, but was saved with {described.bytes:,}"
        )
    return found.changed


def verify(folder: str, described: File) -> None:
    for _ in read(folder, described):
        pass


def read(folder: str, described: File) -> Iterator[dict[str, np.ndarray]]:
    """Yields each block once it has proved sound. Raises DataLossError at any that is not."""
    return scan(folder, described, None)


def scan(
    folder: str, described: File, names: Container[str] | None
) -> Iterator[dict[str, np.ndarray]]:
    """With `names`, it seeks past all other arrays, and so cannot verify any checksum."""
    check_size(folder, described)
    path, left, checksum = f"{folder}/{described.name}", described.bytes, 0

    def take(count: int, is_wanted: bool = True) -> bytes:
        nonlocal left
        data = file.read(count) if is_wanted and 0 < count <= left else b""
        if count > left or (is_wanted and len(data) != count):
            raise files.damaged(path, f"is damaged: a block needs {count:,} bytes of {left:,} left")
        left -= count
        if count and not is_wanted:
            file.seek(described.bytes - left)
        return data

    with files.reading(path) as file:
        while before := left:
            length = take(_WORD.size)
            header = take(min(*_WORD.unpack(length), _MOST_HEADER_BYTES))
            layout = _layout(path, header)
            data = {
                name: take(dtype.itemsize * math.prod(shape), names is None or name in names)
                for name, (dtype, shape) in layout.items()
            }
            stored = take(_WORD.size)
            if names is None:
                checksum = _checksum([length, header, *data.values()], checksum)
                if stored != _WORD.pack(checksum) or (not left and checksum != described.crc32):
                    raise files.damaged(path, "is damaged: its checksum is wrong")
                progress.advance(before - left, "bytes")
            yield {
                name: np.frombuffer(data[name], dtype).reshape(shape)
                for name, (dtype, shape) in layout.items()
                if names is None or name in names
            }


def _layout(path: str, header: bytes) -> dict[str, tuple[np.dtype, list[int]]]:
    with contextlib.suppress(msgspec.DecodeError, UnicodeError):
        layout = msgspec.json.decode(header, type=_Header)
        if _DTYPES.issuperset(kind for kind, _ in layout.values()):
            return {name: (dtype_of(kind), shape) for name, (kind, shape) in layout.items()}
    raise files.damaged(path, "is damaged: the header of a block cannot be read")
