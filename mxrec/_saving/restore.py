"""`restore_checkpoint`."""

import os
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from mxrec._base import arguments
from mxrec._comm import together
from mxrec._saving import between_steps, dense, manifest, naming, partial, staging
from mxrec._saving.directory import Directory, State, locate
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
) -> int:
    """Restores what `save_checkpoint` saved, on any number of ranks and in any storage mode.

    Everything is read and checked before the model changes, so a table that already has rows holds
    both sets for a moment.

    Args:
        model: A built model or layer. If it is compiled, its optimizer is restored too.
        directory: The one given to `save_checkpoint`, or the folder of one checkpoint in it.
        step: The checkpoint's step: the optimizer's `iterations` when it was saved. Defaults to
            the newest checkpoint.
        tables: The names of the only tables to restore. Dense weights then stay as they are.
        skip_mismatch: Restore what still fits a model that has gained or lost features or layers.
            The rest stays as it is, and a warning names it.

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
    path, own = files.path_of(directory), saved_tables(model)
    store, name = together.on_every_rank(_OP, lambda: _choose(path, step))
    name = together.all_gather(_OP, name)[0]

    def read() -> Any:
        # Tables alone may be replaced at any time, as they may be assigned to.
        watch = between_steps.Watch(model, "restored") if tables is None else None
        chain = store.chain(name)
        newest = chain[-1].manifest
        _check_wanted(own, tables)
        if skip_mismatch:
            pairs, values = partial.read(model, own, chain[-1], tables)
        else:
            pairs = _match(model, own, newest.tables, tables)
            values = dense.read(model, chain[-1], pairs) if tables is None else []
        staged = [(t, newest.tables[n], staging.stage(t, chain, n)) for t, n in pairs]
        for _, _, contents in staged:
            contents._warn_of_left_out()
        if watch is not None:
            watch.check()
        return watch, newest, values, staged

    watch, newest, values, staged = together.on_every_rank(_OP, read)
    steps = [int(contents._stats().steps) for _, _, contents in staged]
    for table, saved, contents in staged:
        continues = table_state.has_optimizer(table._config, saved.optimizer)
        table._adopt(contents, newest.id if continues and tables is None else 0)
        if continues and tables is None and saved.learning_rate is not None:
            table_state.set_learning_rate(table._config, saved.learning_rate)
    for variable, value in values:
        variable.assign(value)
    if watch is not None and (
        between_steps.is_stepping(model)
        or steps != [int(table._stats().steps) for table, _, _ in staged]
    ):
        raise watch.refusal("It may now hold parts of two steps, so restore it again. ")
    if values and keras_internals.refresh_constants(model):
        for kind in ("train", "test", "predict"):
            if getattr(model, f"{kind}_function", None) is not None:
                getattr(model, f"make_{kind}_function")(force=True)
    return newest.step


def _choose(path: str, step: int | None) -> tuple[Directory, str]:
    store, only = locate(path)
    steps, unfinished, damage = [], [], None
    for name in [only] if only else store.names():
        state = store.state(name)
        if state is State.UNFINISHED:
            unfinished.append(name)
        elif state is State.FINISHED:
            if step is None:
                return store, name
            try:
                steps.append(manifest.read(store.folder(name)).step)
            except tf.errors.DataLossError as error:
                damage = damage or error
                continue
            if steps[-1] == step:
                return store, name
    if damage is not None:
        raise damage
    if unfinished and not steps:
        missing = f"{store.folder(unfinished[0])}/{manifest.NAME}"
        raise files.damaged(missing, "is missing: that save never finished, and there is no other")
    others = f" of step {step}. It has the steps {sorted(steps)}" if steps else ""
    raise tf.errors.NotFoundError(None, None, f"{path} holds no checkpoint{others}.")


def _check_wanted(own: list[Table], wanted: Any) -> None:
    names = [table._config.name for table in own]
    if wanted is None:
        return
    if isinstance(wanted, str) or not all(isinstance(name, str) for name in wanted):
        raise TypeError(f"`tables` must be a list of table names. Received: tables={wanted!r}")
    if unknown := set(wanted) - set(names):
        raise ValueError(f"The model has no table {sorted(unknown)} to restore. It has {names}.")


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
