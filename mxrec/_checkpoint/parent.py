"""Whether a delta may follow a checkpoint: only if that one, and all it builds on, is whole."""

import warnings
from typing import Any

import msgspec

from mxrec import errors
from mxrec._checkpoint import blocks, files, manifest
from mxrec._checkpoint.directory import Checkpoint
from mxrec._comm import together

# A chain of up to this size takes about as long to read as a save takes to reach the disk.
_ALWAYS_READ_BYTES = 16 << 20


def files_in_doubt(chain: list[Checkpoint], replaces_others: bool) -> list[Any]:
    """The folder and description of each file of a chain that must be read.

    Reading a large base for each delta would cost what deltas save. So it is read when older
    checkpoints are about to be deleted in its favour, and otherwise only if it has been written to.
    """
    committed = files.required(f"{chain[-1].folder}/{manifest.NAME}").changed
    size = sum(file.bytes for each in chain for file in each.manifest.files())
    return [
        (each.folder, msgspec.to_builtins(file))
        for each in chain
        for file, changed in zip(each.manifest.files(), each.changed, strict=True)
        if replaces_others or size <= _ALWAYS_READ_BYTES or changed > committed
    ]


def are_whole(op: str, in_doubt: list[Any]) -> bool:
    """The ranks share the reading."""
    rank, ranks = together.rank_and_size()

    def read() -> bool:
        try:
            for folder, file in in_doubt[rank::ranks]:
                blocks.verify(folder, blocks.File(**file))
        except errors.DataLossError as error:
            warn_of(error)
            return False
        return True

    return all(together.all_gather(op, together.on_every_rank(op, read)))


def warn_of(damage: errors.DataLossError) -> None:
    warnings.warn(f"{damage.message} This save is a full one, and does not need it.", stacklevel=2)
