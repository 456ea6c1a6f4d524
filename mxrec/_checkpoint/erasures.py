"""The record of each erasure in a directory.

It tells trainers, and readers of changes, which keys to drop. It has the keys and nothing else of
them: no row, and no string.
"""

import re
from collections.abc import Container, Sequence

import msgspec
import numpy as np

from mxrec import errors
from mxrec._checkpoint import files, manifest, matcher
from mxrec._checkpoint.manifest import Identity

_FORMAT = manifest.Format("mxrec erasure", 1)
_NAME = re.compile(r"erasure-([0-9]{1,18})\.json")


class Erasure(msgspec.Struct, frozen=True):
    id: int
    # All tables of the model that had the table, since the matcher knows one by the others too.
    tables: list[Identity]
    number: int  # the table's place among them
    keys: list[manifest.Int64]

    def sorted_keys(self) -> np.ndarray:
        return np.unique(np.array(self.keys, np.int64))

    def places_in(self, tables: Sequence[Identity]) -> list[int]:
        return [i for i, place in pairs_of(tables, self.tables).items() if place == self.number]


def pairs_of(own: Sequence[Identity], others: Sequence[Identity]) -> dict[int, int]:
    """Returns the place in `others` of each of `own`, though Keras may number their names anew."""
    both = [own, others]
    automatic = {"sparse_embedding", *(x.stem() for side in both for x in side if x.is_numbered)}
    if any(table.path is None for side in both for table in side):  # Version 1 has only names.
        both = [[Identity(name=table.name, dim=table.dim) for table in side] for side in both]
    ours, theirs = ([table.part(automatic) for table in side] for side in both)
    return matcher.match(ours, theirs)


def is_record(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def ids_in(directory: str) -> list[int]:
    return sorted(
        int(match[1]) for match in map(_NAME.fullmatch, files.entries(directory)) if match
    )


def _path(directory: str, number: int) -> str:
    return f"{directory}/erasure-{number}.json"


def read(directory: str, number: int) -> Erasure:
    try:
        return _FORMAT.read(_path(directory, number), Erasure)
    except errors.DataLossError as error:
        message = f"{error.message} Delete that record, and erase its keys again."
        raise errors.DataLossError(None, None, message) from error


def read_all(directory: str, known: Container[int]) -> list[Erasure]:
    """Returns the erasures whose ids are not `known`."""
    return [read(directory, number) for number in ids_in(directory) if number not in known]


def write(directory: str, erasure: Erasure, draft: str) -> None:
    """The record appears whole or not at all. It is first written under the name `draft`."""
    with files.writing(f"{directory}/{draft}") as file:
        file.write(_FORMAT.encode(erasure).encode())
    files.rename(f"{directory}/{draft}", _path(directory, erasure.id))
    files.make_durable(directory)
