"""The file that describes a checkpoint, and whose arrival makes it complete."""

import json
import zlib
from typing import Annotated, Any

import msgspec

from mxrec._base import bounded_json
from mxrec._checkpoint import files
from mxrec._checkpoint.blocks import File, Name
from mxrec._checkpoint.matcher import Clues, Part

FORMAT = "mxrec checkpoint"
FORMAT_VERSION = 3
NAME = "manifest.json"

# Room for 250,000 shards, such as those of 1,000 tables on 250 ranks, and as many variables.
_MOST_BYTES, _MOST_CONTAINERS, _MOST_VALUES = 128 << 20, 1_500_000, 6_000_000


class Shard(msgspec.Struct, frozen=True):
    file: File
    keys: int  # in the table, whether or not a delta holds them
    pending_keys: int


class SavedTable(msgspec.Struct, frozen=True):
    name: str
    dim: int
    optimizer: str
    learning_rate: float | None
    steps: int
    shards: Annotated[list[Shard], msgspec.Meta(min_length=1)]
    # These identify it: see matcher.py. Version 1 has no path, and version 2 no clues.
    path: str | None = None
    features: list[str] = []
    clues: Clues = {}


class SavedVariable(msgspec.Struct, frozen=True):
    name: str  # see naming.py
    # For an optimizer's slot, its owner's number among the model's variables and then its tables.
    slot_of: int | None
    clues: Clues = {}


class Vocabulary(msgspec.Struct, frozen=True):
    """Stands for a layer's words, its bin boundaries or the settings of its hash."""

    part: Part
    size: int
    crc32: int


class Run(msgspec.Struct, frozen=True):
    """A model from its creation or its last restore on, with the number of saves that it made."""

    id: int
    saves: int


class Manifest(msgspec.Struct, frozen=True):
    id: int
    step: int
    # The folder and the id of the checkpoint that a delta follows.
    parent: Name | None
    parent_id: int | None
    tables: list[SavedTable]
    # Its blocks are the model's variables, then the optimizer's, and then the vocabularies.
    dense: File
    model_variables: int
    variables: list[SavedVariable] = []  # not in version 1
    # Versions 1 and 2 lack the rest.
    vocabularies: list[Vocabulary] = []
    finite: bool = True  # whether the model had not diverged
    lineage: list[Run] = []
    previous_id: int | None = None  # of the directory's newest checkpoint before this one
    highest_step: int | None = None  # of all that the directory has had before this one

    def files(self) -> list[File]:
        return [self.dense, *(shard.file for table in self.tables for shard in table.shards)]


def _checksum(content: Any) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def encode(manifest: Manifest) -> str:
    content = {"format": FORMAT, "format_version": FORMAT_VERSION, **msgspec.to_builtins(manifest)}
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
        manifest = msgspec.convert(content, Manifest)
        _check(manifest)
    except (
        ValueError,
        TypeError,
        KeyError,
        AttributeError,
        RecursionError,
        msgspec.DecodeError,
    ) as error:
        raise files.damaged(path, f"is damaged: {error}") from error
    return manifest


def _check(manifest: Manifest) -> None:
    # A block takes at least 8 bytes.
    if not 0 <= manifest.model_variables <= (len(manifest.variables) or manifest.dense.bytes // 8):
        raise ValueError(f"it cannot have {manifest.model_variables:,} variables of the model")
    owners = range(manifest.model_variables + len(manifest.tables))
    if any(each.slot_of is not None and each.slot_of not in owners for each in manifest.variables):
        raise ValueError("it has a slot of no variable")


def lineage_of(name: str, saved: Manifest) -> list[Run]:
    """All checkpoints of versions 1 and 2 in a directory count as those of one run."""
    number = name.rpartition("-")[2]
    return saved.lineage or [Run(0, int(number) if number.isdecimal() else 0)]
