"""The file that describes a checkpoint, and whose arrival makes it complete."""

import dataclasses
import json
import re
import typing
import zlib
from typing import Any

from mxrec._base import bounded_json
from mxrec._checkpoint import files
from mxrec._checkpoint.blocks import File
from mxrec._checkpoint.matcher import Clues
from mxrec._keras.matching.vocabularies import Vocabulary

FORMAT = "mxrec checkpoint"
FORMAT_VERSION = 3
NAME = "manifest.json"

# Room for 250,000 shards, such as those of 1,000 tables on 250 ranks, and as many variables.
_MOST_BYTES, _MOST_CONTAINERS, _MOST_VALUES = 128 << 20, 1_500_000, 6_000_000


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
    clues: Clues  # see matcher.py; versions 1 and 2 have none


@dataclasses.dataclass(frozen=True)
class SavedVariable:
    name: str  # see naming.py
    # For an optimizer's slot, its owner's number among the model's variables and then its tables.
    slot_of: int | None
    clues: Clues


@dataclasses.dataclass(frozen=True)
class Run:
    """See lineage.py."""

    id: int
    saves: int


@dataclasses.dataclass(frozen=True)
class Manifest:
    id: int
    step: int
    # The folder and the id of the checkpoint that a delta follows.
    parent: str | None
    parent_id: int | None
    tables: list[SavedTable]
    dense: (
        File  # a block for each variable of the model, then of its optimizer, then each vocabulary
    )
    model_variables: int
    variables: list[SavedVariable]  # version 1 has none
    # Versions 1 and 2 lack the rest.
    vocabularies: list[Vocabulary]
    finite: bool  # whether the model had not diverged
    lineage: list[Run]
    previous_id: int | None  # of the directory's newest checkpoint before this one
    highest_step: int | None  # of all that the directory has had before this one

    def files(self) -> list[File]:
        return [self.dense, *(shard.file for table in self.tables for shard in table.shards)]


def _checksum(content: Any) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def encode(manifest: Manifest) -> str:
    content = {"format": FORMAT, "format_version": FORMAT_VERSION, **dataclasses.asdict(manifest)}
    text = json.dumps({**content, "crc32": _checksum(content)}, indent=1) + "\n"
    try:
        _bounded(text.encode())
    except bounded_json.TooLarge as error:
        raise ValueError(
            f"The model is too large for one manifest: {error}. Save it in parts."
        ) from None
    return text


def _bounded(text: bytes) -> Any:
    if len(text) > _MOST_BYTES:
        raise bounded_json.TooLarge(f"it has more than the limit of {_MOST_BYTES:,} bytes")
    return bounded_json.loads(text, _MOST_CONTAINERS, _MOST_VALUES)


def read(folder: str) -> Manifest:
    path = f"{folder}/{NAME}"
    if (size := files.required(path).bytes) > _MOST_BYTES:
        raise files.damaged(path, f"has {size:,} bytes, but a manifest has at most {_MOST_BYTES:,}")
    with files.reading(path) as file:
        text = file.read()
    try:
        content = _bounded(text)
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
        content["tables"] = [{"features": [], "clues": {}, **table} for table in content["tables"]]
        if version < 3:
            content["variables"] = [{**each, "clues": {}} for each in content["variables"]]
            content |= {"vocabularies": [], "finite": True, "lineage": []}
            content |= {"previous_id": None, "highest_step": None}
        manifest = parse(Manifest, content)
        _check(manifest)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise files.damaged(path, f"is damaged: {error}") from error
    return manifest


def _check(manifest: Manifest) -> None:
    names = [file.name for file in manifest.files()] + [manifest.parent or "none"]
    if not all(re.fullmatch(r"\w[\w.-]*", name) for name in names):
        raise ValueError("it names a file outside the checkpoint")
    if not all(table.shards for table in manifest.tables):
        raise ValueError("it has a table with no shard")
    # A block takes at least 8 bytes.
    if not 0 <= manifest.model_variables <= (len(manifest.variables) or manifest.dense.bytes // 8):
        raise ValueError(f"it cannot have {manifest.model_variables:,} variables of the model")
    owners = range(manifest.model_variables + len(manifest.tables))
    if any(each.slot_of is not None and each.slot_of not in owners for each in manifest.variables):
        raise ValueError("it has a slot of no variable")


def parse(kind: Any, value: Any) -> Any:
    """Undoes `dataclasses.asdict` for the classes above, and checks each type."""
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return kind(*(parse(field.type, value[field.name]) for field in dataclasses.fields(kind)))
    if typing.get_origin(kind) is list:
        return [parse(typing.get_args(kind)[0], item) for item in value]
    if typing.get_origin(kind) is dict:
        return {key: parse(typing.get_args(kind)[1], item) for key, item in value.items()}
    if not isinstance(value, kind):
        raise TypeError(f"{value!r:.40} is not of type {kind}")
    return value
