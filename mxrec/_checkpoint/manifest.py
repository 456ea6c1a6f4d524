"""The file that describes a checkpoint, and whose arrival makes it complete."""

import dataclasses
import json
import re
import secrets
import zlib
from collections.abc import Container
from typing import Annotated, Any

import msgspec

from mxrec._base import bounded_json
from mxrec._checkpoint import files
from mxrec._checkpoint.blocks import File, Name
from mxrec._checkpoint.matcher import Clues, Part

NAME = "manifest.json"

# Room for 250,000 shards, such as those of 1,000 tables on 250 ranks, and as many variables.
_MOST_BYTES, _MOST_CONTAINERS, _MOST_VALUES = 128 << 20, 1_500_000, 6_000_000


Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]


def new_id() -> int:
    """It is never 0, and a program that reads JSON numbers as floats gets it exactly."""
    return 1 + secrets.randbits(52)


class Shard(msgspec.Struct, frozen=True):
    file: File
    keys: int  # in the table, whether or not a delta holds them
    pending_keys: int


class Identity(msgspec.Struct, frozen=True, kw_only=True):
    """What tells a table from the others. Version 1 has no path, and version 2 no clues."""

    name: str
    dim: int
    path: str | None = None  # the names of the layers that hold it, joined by "/"
    features: list[str] = []  # in collections
    clues: Clues = {}
    is_numbered: bool = False  # whether Keras made the name up; versions 1 and 2 do not say

    def identity(self) -> "Identity":
        return Identity(**{name: getattr(self, name) for name in Identity.__struct_fields__})

    def stem(self) -> str:
        return re.sub(r"_\d+$", "", self.name)

    def part(self, automatic_names: Container[str]) -> Part:
        """`automatic_names` are those that Keras makes up, without their numbers."""
        features = self.features
        towers = set((self.path or "").split("/")) - {"", self.name, *"/".join(features).split("/")}
        # A collection's features say which of its inputs feeds which table.
        clues = {"feature": features} if features else self.clues
        clues = clues | ({"tower": sorted(towers)} if towers else {})
        is_named = self.stem() not in automatic_names
        return Part(self.name * is_named, clues, [self.dim], f"table '{self.name}'", is_table=True)


class SavedTable(Identity, frozen=True, kw_only=True):
    optimizer: str
    learning_rate: float | None
    steps: int
    shards: Annotated[list[Shard], msgspec.Meta(min_length=1)]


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
    # The ids of the directory's erasures when this was saved, and of those its files reflect now.
    erasures: list[int] = []
    erased: list[int] = []

    def __post_init__(self) -> None:
        # A block takes at least 8 bytes.
        if not 0 <= self.model_variables <= (len(self.variables) or self.dense.bytes // 8):
            raise ValueError(f"it cannot have {self.model_variables:,} variables of the model")
        owners = range(self.model_variables + len(self.tables))
        if any(each.slot_of is not None and each.slot_of not in owners for each in self.variables):
            raise ValueError("it has a slot of no variable")

    def files(self) -> list[File]:
        return [self.dense, *(shard.file for table in self.tables for shard in table.shards)]


def _checksum(content: Any) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def _bounded(text: bytes) -> Any:
    if len(text) > _MOST_BYTES:
        raise bounded_json.TooLarge(f"it has more than the limit of {_MOST_BYTES:,} bytes")
    return bounded_json.loads(text, _MOST_CONTAINERS, _MOST_VALUES)


@dataclasses.dataclass(frozen=True)
class Format:
    """A JSON file with the name and the version of its format, and a checksum."""

    name: str
    version: int

    def encode(self, value: msgspec.Struct) -> str:
        content = {
            "format": self.name,
            "format_version": self.version,
            **msgspec.to_builtins(value),
        }
        text = json.dumps({**content, "crc32": _checksum(content)}, indent=1) + "\n"
        try:
            _bounded(text.encode())
        except bounded_json.TooLarge as error:
            raise ValueError(f"This is too large for one {self.name}: {error}. Split it.") from None
        return text

    def read(self, path: str, kind: Any) -> Any:
        if (size := files.required(path).bytes) > _MOST_BYTES:
            raise files.damaged(
                path, f"has {size:,} bytes, but a manifest has at most {_MOST_BYTES:,}"
            )
        with files.reading(path) as file:
            text = file.read()
        try:
            content = _bounded(text)
            if content["format"] != self.name:
                raise ValueError("it is of another format")
            if (version := content["format_version"]) not in range(1, self.version + 1):
                raise files.damaged(
                    path,
                    f"has format version {version!r}, but this mxrec reads versions 1 to "
                    f"{self.version}. Upgrade mxrec",
                )
            if content.pop("crc32") != _checksum(content):
                raise ValueError("its checksum is wrong")
            return msgspec.convert(content, kind)
        except (ValueError, TypeError, LookupError, RecursionError, msgspec.DecodeError) as error:
            raise files.damaged(path, f"is damaged: {error}") from error


FORMAT = Format("mxrec checkpoint", 3)


def read(folder: str) -> Manifest:
    return FORMAT.read(f"{folder}/{NAME}", Manifest)


def lineage_of(name: str, saved: Manifest) -> list[Run]:
    """All checkpoints of versions 1 and 2 in a directory count as those of one run."""
    number = name.rpartition("-")[2]
    return saved.lineage or [Run(0, int(number) if number.isdecimal() else 0)]
