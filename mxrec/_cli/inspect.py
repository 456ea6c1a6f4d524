"""`mxrec inspect`."""

import argparse
import os

import tensorflow as tf

from mxrec._base.columns import aligned
from mxrec._checkpoint import blocks, files, manifest
from mxrec._checkpoint.directory import Directory, State, locate
from mxrec._cli.errors import InputError

SUMMARY = "List the tables, steps and sizes of checkpoints, and verify their checksums."


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", metavar="PATH", help="a directory of checkpoints, or the folder of one"
    )


def run(path: str) -> None:
    try:
        store, states = _find(files.path_of(path))
        faults = [fault for name in states if (fault := _inspect(store, name, states))]
    except (ValueError, tf.errors.OpError) as error:
        raise InputError(getattr(error, "message", error)) from error
    if faults:
        raise InputError(faults[0])


def _find(path: str) -> tuple[Directory, dict[str, State]]:
    """The checkpoints at `path`, oldest first: a directory's, or the one that it names."""
    store, only = locate(path.removesuffix(manifest.NAME) or ".")
    states = {only: store.state(only)} if only else store.states()
    listed = {name: states[name] for name in reversed(states) if states[name] is not State.FOREIGN}
    if not listed:
        raise ValueError(f"{path} holds no checkpoint of mxrec.save_checkpoint")
    return store, listed


def _inspect(store: Directory, name: str, listed: dict[str, State]) -> str | None:
    """Prints one checkpoint. Returns what is wrong with it, if anything."""
    if listed[name] is State.UNFINISHED:
        print(f"{name}: unfinished; the next save removes it\n")
        return None if State.FINISHED in listed.values() else f"{name} is unfinished"
    try:
        chain = store.chain(name)
        for checkpoint in chain:
            # One that is listed too is read in its own turn.
            if checkpoint is chain[-1] or os.path.basename(checkpoint.folder) not in listed:
                for file in checkpoint.manifest.files():
                    blocks.verify(checkpoint.folder, file)
    except tf.errors.DataLossError as error:
        print(f"{name}: DAMAGED. {error.message}\n")
        return error.message
    described = chain[-1].manifest
    kind = "full" if described.parent is None else f"a delta after {described.parent}"
    kind += "" if described.finite else ", with weights that are not finite"
    size = sum(file.bytes for file in described.files())
    print(f"{name}: step {described.step}, {kind}, {size:,} bytes, checksums verified")
    header = "Table", "Dim", "Optimizer", "Steps", "Keys", "Pending keys", "Shards", "Bytes"
    print(aligned([header, *map(_row, described.tables)]) + "\n")
    return None


def _row(table: manifest.SavedTable) -> list[object]:
    # A name from a file must not drive the terminal.
    name, optimizer = (repr(text)[1:-1] for text in (table.name, table.optimizer))
    keys, pending, size = (
        sum(column)
        for column in zip(
            *((s.keys, s.pending_keys, s.file.bytes) for s in table.shards), strict=True
        )
    )
    return [name, table.dim, optimizer, table.steps, keys, pending, len(table.shards), size]
