"""Looks into a directory of checkpoints and changes it, without the model's code.

These functions need no TensorFlow. They work on chains of deltas, on the shards of many ranks and
on remote directories, and their memory does not grow with the rows. Each has a command of its name.
"""

import functools
import os
from collections.abc import Iterable
from typing import Any

from mxrec._base import arguments, progress
from mxrec._checkpoint import choosing, files
from mxrec._checkpoint.directory import Directory, locate
from mxrec._checkpoint.tools import comparing, dumping, erasing, rolling_back, rows
from mxrec._checkpoint.tools import keys_file as key_files
from mxrec._checkpoint.tools.comparing import Move, TableDiff
from mxrec._checkpoint.tools.dumping import Dumped
from mxrec._checkpoint.tools.erasing import Erased
from mxrec._checkpoint.tools.keys import Keys

__all__ = ["Dumped", "Erased", "Move", "TableDiff", "diff", "dump", "erase", "rollback"]

_Path = str | os.PathLike[str]


def dump(
    directory: _Path,
    table: str,
    *,
    step: int | None = None,
    keys: Iterable[Any] | None = None,
    output: _Path | None = None,
) -> Dumped:
    """Writes a table's columns `key` and `row`, and `string` and `score` if it has them.

    Args:
        directory: A directory of checkpoints, or the folder of one.
        table: The table's name, as `mxrec inspect` shows it.
        step: The checkpoint's step. Defaults to the newest checkpoint.
        keys: The only keys to write: integers, or string ids.
        output: A file whose name ends in `.parquet`, `.csv`, `.npz` or `.npy`. Without one, the
            rows are printed.
    """
    wanted = None if keys is None else Keys(keys)
    target = None if output is None else files.path_of(output)
    write = functools.partial(
        dumping.dump, path := files.path_of(directory), table, step, wanted, target
    )
    return choosing.keeping_up(path, step, write) if target else write()


def diff(directory: _Path, step: int, other_step: int) -> list[TableDiff]:
    """Says for each table what changed from `step` to `other_step`."""
    path, steps = files.path_of(directory), {"step": step, "other_step": other_step}
    first, second = (arguments.integer(*pair, low=0) for pair in steps.items())

    def compare() -> list[TableDiff]:
        with progress.shown("Comparing", "bytes"):
            return comparing.diff(rows.chain_at(path, first), rows.chain_at(path, second))

    return choosing.keeping_up(path, first, compare)


def erase(
    directory: _Path,
    table: str,
    keys: Iterable[Any] | None = None,
    *,
    keys_file: _Path | None = None,
    dry_run: bool = False,
) -> Erased:
    """Takes the rows, state, counts and strings of some keys out of every checkpoint.

    Followers and readers of changes then drop the keys, and so does a running trainer at its next
    save. If the call fails or is cut short, nothing else is lost, and a repeat finishes the job.

    Args:
        directory: A directory of checkpoints.
        table: The table's name, as `mxrec inspect` shows it.
        keys: Integers, or string ids.
        keys_file: In place of `keys`, a text or CSV file with a key on each line.
        dry_run: Only say what would go.

    Raises:
        mxrec.errors.DataLossError: If a damaged checkpoint may still have the keys. They
            are then gone from all others.
        mxrec.errors.AbortedError: If another erase is at work, or a save does not finish.
    """
    if keys is not None and keys_file is None:
        wanted = Keys(keys)
    elif keys is None and keys_file is not None:
        wanted = key_files.read(files.path_of(keys_file), table)
    else:
        raise ValueError("Give either `keys` or `keys_file`.")
    return erasing.erase(_whole(directory), table, wanted, arguments.boolean("dry_run", dry_run))


def rollback(directory: _Path, step: int) -> str:
    """Makes the checkpoint of `step` the newest, with its optimizer. Nothing is deleted.

    Stop the trainer first: its next save would be newer still.

    Returns:
        The folder of the checkpoint that is now the newest.
    """
    return rolling_back.rollback(_whole(directory), arguments.integer("step", step, low=0))


def _whole(directory: _Path) -> Directory:
    store, only = locate(files.path_of(directory))
    if only:
        raise ValueError(f"{directory} is one checkpoint. Give its directory, {store.path}.")
    return store
