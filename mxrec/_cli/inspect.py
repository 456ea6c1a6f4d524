"""`mxrec inspect`."""

import argparse

from mxrec import errors
from mxrec._base import progress
from mxrec._base.columns import aligned
from mxrec._checkpoint import blocks, files, manifest
from mxrec._checkpoint.directory import Checkpoint, Directory, State, locate
from mxrec._checkpoint.tools.rows import table_names
from mxrec._cli.errors import InputError, input_errors

SUMMARY = "List the tables, steps and sizes of checkpoints, and verify their checksums."


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", metavar="PATH", help="a directory of checkpoints, or the folder of one"
    )


def run(path: str) -> None:
    with input_errors():
        store, states = _find(files.path_of(path))
        verified: dict[str, str | None] = {}
        faults = [fault for name in states if (fault := _inspect(store, name, states, verified))]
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


def _verify(store: Directory, newest: Checkpoint, verified: dict[str, str | None]) -> str | None:
    """Returns what is wrong with a checkpoint or with one that it builds on, if anything.

    `verified` has the earlier answers by folder, so that each file of a chain is read once.
    """
    try:
        for checkpoint in store.ancestry(newest):
            if checkpoint.folder in verified:
                return verified[checkpoint.folder]
            with progress.shown("Verifying", "bytes"):
                progress.expect(sum(file.bytes for file in checkpoint.manifest.files()), "bytes")
                for file in checkpoint.manifest.files():
                    blocks.verify(checkpoint.folder, file)
    except errors.DataLossError as error:
        return error.message
    return None


def _inspect(
    store: Directory, name: str, listed: dict[str, State], verified: dict[str, str | None]
) -> str | None:
    """Prints one checkpoint. Returns what is wrong with it, if anything."""
    if listed[name] is State.UNFINISHED:
        print(f"{name}: unfinished; the next save removes it\n")
        return None if State.FINISHED in listed.values() else f"{name} is unfinished"
    try:
        checkpoint = Checkpoint.at(store.folder(name))
        fault = verified[checkpoint.folder] = _verify(store, checkpoint, verified)
    except errors.DataLossError as error:
        fault = error.message
    if fault:
        print(f"{name}: DAMAGED. {fault}\n")
        return fault
    described = checkpoint.manifest
    kind = "full" if described.parent is None else f"a delta after {described.parent}"
    kind += "" if described.finite else ", with weights that are not finite"
    size = sum(file.bytes for file in described.files())
    print(f"{name}: step {described.step}, {kind}, {size:,} bytes, checksums verified")
    header = "Table", "Dim", "Optimizer", "Steps", "Keys", "Pending keys", "Shards", "Bytes"
    print(aligned([header, *map(_row, table_names(described), described.tables)]) + "\n")
    return None


def _row(name: str, table: manifest.SavedTable) -> list[object]:
    # A name from a file must not drive the terminal.
    name, optimizer = (repr(text)[1:-1] for text in (name, table.optimizer))
    keys, pending, size = (
        sum(column)
        for column in zip(
            *((s.keys, s.pending_keys, s.file.bytes) for s in table.shards), strict=True
        )
    )
    return [name, table.dim, optimizer, table.steps, keys, pending, len(table.shards), size]
