"""What an export tells `mxrec serve` about itself. It lies in the SavedModel's graph, as JSON."""

from typing import Any

import msgspec
import tensorflow as tf

from mxrec._checkpoint.blocks import File
from mxrec._checkpoint.manifest import Identity, Vocabulary
from mxrec._checkpoint.matcher import Part
from mxrec._keras.matching.naming import NameRules

VERSION = 1


class ExportedTable(msgspec.Struct, frozen=True):
    name: str
    keys: int
    # The rest is for a live export.
    arguments: dict[str, Any] = {}  # of a SparseEmbedding that stores its rows in the same way
    pieces: int = 0  # how many blocks of the file of rows are this table's
    identity: Identity | None = None  # None for one that the model's checkpoints do not hold
    reads_strings: bool = False  # whether the graph needs a string for every key
    erased: list[int] = []  # the ids of the erasures that its rows reflect


class Live(msgspec.Struct, frozen=True):
    """All that is needed to match the export with a checkpoint of its model."""

    rows: File
    rules: NameRules
    variables: list[Part]
    vocabularies: list[Vocabulary]


class Description(msgspec.Struct, frozen=True):
    step: int | None
    tables: list[ExportedTable]
    live: Live | None


def attach(module: tf.Module, description: Description, **parts: Any) -> None:
    """Adds the description to what is saved, with other `parts` that only the server uses."""
    text = msgspec.json.encode(description)
    module._mxrec = own = tf.Module()
    own.describe = tf.function(lambda: (VERSION, text), input_signature=[], autograph=False)
    for name, part in parts.items():
        setattr(own, name, part)


def read(loaded: Any) -> tuple[Description, Any]:
    """Returns the description and the other parts. Exports of releases before 0.3 have neither."""
    if (own := getattr(loaded, "_mxrec", None)) is None:
        return Description(None, [], None), None
    version, text = (each.numpy() for each in own.describe())
    if version > VERSION:
        raise ValueError(
            f"The export has format version {version}, but this mxrec reads versions up to "
            f"{VERSION}. Upgrade mxrec."
        )
    return msgspec.json.decode(text, type=Description), own
