"""The file that describes a checkpoint, and whose arrival makes it complete."""

import dataclasses
import json
import re
import typing
import zlib
from typing import Any

from mxrec._saving.blocks import File
from mxrec._tf import files

FORMAT = "mxrec checkpoint"
FORMAT_VERSION = 3
NAME = "manifest.json"

_MOST_BYTES = 256 << 20


@dataclasses.dataclass(frozen=True)
class Shard:
    file: File
    keys: int  # in the table, whether or not a delta holds them
    pending_keys: int


@dataclasses.dataclass(frozen=True)
class SavedTable:
    name: str
    dim: int
    optimizer: str
    learning_rate: float | None
    steps: int
    shards: list[Shard]
    path: str | None  # see naming.py; version 1 has none
    features: list[str]  # in collections; they may be absent


@dataclasses.dataclass(frozen=True)
class SavedVariable:
    name: str  # see naming.py
    # For an optimizer's slot, its owner's number among the model's variables and then its tables.
    slot_of: int | None


@dataclasses.dataclass(frozen=True)
class Manifest:
    id: int
    step: int
    # The folder and the id of the checkpoint that a delta follows.
    parent: str | None
    parent_id: int | None
    tables: list[SavedTable]
    dense: File  # a block for each of the model's variables, and then for each of its optimizer's
    model_variables: int
    variables: list[SavedVariable]  # one for each block of `dense`; version 1 has none

    def files(self) -> list[File]:
        return [self.dense, *(shard.file for table in self.tables for shard in table.shards)]


def _checksum(content: Any) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def encode(manifest: Manifest) -> str:
    content = {"format": FORMAT, "format_version": FORMAT_VERSION, **dataclasses.asdict(manifest)}
    return json.dumps({**content, "crc32": _checksum(content)}, indent=1) + "\n"


def read(folder: str) -> Manifest:
    path = f"{folder}/{NAME}"
    if (size := files.required(path).bytes) > _MOST_BYTES:
        raise files.damaged(path, f"has {size:,} bytes, but a manifest has at most {_MOST_BYTES:,}")
    with files.reading(path) as file:
        text = file.read()
    try:
        content = json.loads(text)
        if content["format"] != FORMAT:
            raise ValueError("it is of another format")
        if (version := content["format_version"]) not in range(1, FORMAT_VERSION + 1):
            raise files.damaged(
                path,
                f"has format version {version!r}, but this mxrec reads versions 1 to "
                f"{FORMAT_VERSION}. Upgrade mxrec",
            )
        if content.pop("crc32") != _checksum(content):
            raise ValueError("its checksum is wrong")
        if version == 1:
            tables = [{**table, "path": None} for table in content["tables"]]
            content |= {"tables": tables, "variables": []}
        content["tables"] = [{"features": [], **table} for table in content["tables"]]
        manifest = parse(Manifest, content)
        names = [file.name for file in manifest.files()] + [manifest.parent or "none"]
        if not all(re.fullmatch(r"\w[\w.-]*", name) for name in names):
            raise ValueError("it names a file outside the checkpoint")
        if not all(table.shards for table in manifest.tables):
            raise ValueError("it has a table with no shard")
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise files.damaged(path, f"is damaged: {error}") from error
    return manifest


def parse(kind: Any, value: Any) -> Any:
    """Undoes `dataclasses.asdict` for the classes above, and checks each type."""
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return kind(*(parse(field.type, value[field.name]) for field in dataclasses.fields(kind)))
    if typing.get_origin(kind) is list:
        return [parse(typing.get_args(kind)[0], item) for item in value]
    if not isinstance(value, kind):
        raise TypeError(f"{value!r:.40} is not of type {kind}")
    return value
