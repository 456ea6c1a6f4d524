"""`restore_checkpoint`."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

import keras

from mxrec._base import arguments
from mxrec._comm import together
from mxrec._saving import between_steps, choosing, dense, naming, partial
from mxrec._saving.catching_up import CatchUp
from mxrec._saving.directory import Checkpoint, Directory
from mxrec._saving.manifest import SavedTable
from mxrec._saving.save import saved_tables
from mxrec._table import table_state
from mxrec._table.table import Table
from mxrec._tf import files, keras_internals

_OP = "restore_checkpoint"


def restore_checkpoint(
    model: keras.Layer,
    directory: str | os.PathLike[str],
    *,
    step: int | None = None,
    tables: Sequence[str] | None = None,
    skip_mismatch: bool = False,
    rows_only: bool = False,
    lock: contextlib.AbstractContextManager[Any] | None = None,
) -> int:
    """Restores what `save_checkpoint` saved, on any number of ranks and in any storage mode.

    A model that holds an earlier checkpoint of the same chain, unchanged, reads only the deltas
    that it lacks, and takes them in place. Any other holds both sets of rows for a moment. Either
    way, all is read and checked before the model changes, and other threads may predict meanwhile.

    Args:
        model: A built model or layer. If it is compiled, its optimizer is restored too.
        directory: The one given to `save_checkpoint`, or the folder of one checkpoint in it.
        step: The checkpoint's step: the optimizer's `iterations` when it was saved. Defaults to
            the newest checkpoint.
        tables: The names of the only tables to restore. Dense weights then stay as they are.
        skip_mismatch: Restore what still fits a model that has gained or lost features or layers.
            The rest stays as it is, and a warning names it.
        rows_only: For a server: restore rows and dense weights, and spend no memory on optimizer
            state or pending counts. The tables then refuse to train or to be saved.
        lock: Is held while the model changes, and not while files are read. A request that holds
            it too sees one step in all tables and weights.

    Returns:
        The checkpoint's step.

    Raises:
        tf.errors.NotFoundError: If there is no such checkpoint.
        tf.errors.DataLossError: If it is damaged or incomplete.
        tf.errors.FailedPreconditionError: If another thread trains the model meanwhile.
        ValueError: If it does not fit the model.
    """
    step = arguments.optional_integer("step", step, low=0)
    skip_mismatch = arguments.boolean("skip_mismatch", skip_mismatch)
    rows_only = arguments.boolean("rows_only", rows_only)
    if not isinstance(lock, contextlib.AbstractContextManager | None):
        raise TypeError(f"`lock` must work in `with`, as threading.Lock() does. Received: {lock!r}")
    path, own = files.path_of(directory), saved_tables(model)

    def read() -> Any:
        store, name = together.on_every_rank(_OP, lambda: choosing.choose(path, step))
        name = together.all_gather(_OP, name)[0]
        return together.on_every_rank(_OP, lambda: read_from(store, name))

    def read_from(store: Directory, name: str) -> Any:
        # Tables alone may be replaced at any time, as they may be assigned to.
        watch = between_steps.Watch(model, "restored") if tables is None else None
        newest = Checkpoint.at(store.folder(name))
        arguments.table_names(tables, [table._config.name for table in own], "The model")
        if skip_mismatch:
            pairs, values = partial.read(model, own, newest, tables, not rows_only)
        else:
            pairs = _match(model, own, newest.manifest.tables, tables)
            values = dense.read(model, newest, pairs, not rows_only) if tables is None else []
        catch_up = CatchUp(store, newest, pairs, rows_only)
        if watch is not None:
            watch.check()
        return watch, newest.manifest.step, values, catch_up

    watch, restored, values, catch_up = choosing.keeping_up(path, step, read)
    with lock or contextlib.nullcontext():
        together.on_every_rank(_OP, lambda: catch_up.apply(whole_model=tables is None))
        for variable, value in values:
            variable.assign(value)
        if values and keras_internals.refresh_constants(model):
            for kind in ("train", "test", "predict"):
                if getattr(model, f"{kind}_function", None) is not None:
                    getattr(model, f"make_{kind}_function")(force=True)
    if watch is not None and (between_steps.is_stepping(model) or catch_up.has_been_trained()):
        raise watch.refusal("It may now hold parts of two steps, so restore it again. ")
    return restored


def _match(
    model: keras.Layer, own: list[Table], saved: list[SavedTable], wanted: Any
) -> list[tuple[Table, int]]:
    """Each table to restore, with its number in the checkpoint."""
    names, saved_names = [table._config.name for table in own], [table.name for table in saved]
    numbers = naming.match(*naming.table_identities(model, own, saved))
    if wanted is None and (None in numbers or len(own) != len(saved)):
        raise ValueError(
            f"The checkpoint has the tables {saved_names}, but the model has {names}. Pass "
            "skip_mismatch=True, or name those to restore in `tables`."
        )
    pairs = []
    for table, name, number in zip(own, names, numbers, strict=True):
        if wanted is None or name in wanted:
            if number is None:
                raise ValueError(f"The checkpoint has no table '{name}'. It has {saved_names}.")
            table_state.check_dim(table._config, (saved[number].dim,))
            pairs.append((table, number))
    return pairs
