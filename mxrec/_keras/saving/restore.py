"""`restore_checkpoint`."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

import keras

from mxrec._base import arguments, gate, progress
from mxrec._checkpoint import choosing, files
from mxrec._checkpoint.directory import Checkpoint, Directory
from mxrec._comm import together
from mxrec._keras.matching import vocabularies
from mxrec._keras.saving import background, between_steps, lineage, requests, statistics
from mxrec._keras.saving.catching_up import CatchUp
from mxrec._keras.saving.plan import RestorePlan
from mxrec._keras.saving.save import saved_tables
from mxrec._keras.training import step_guard
from mxrec._tf import keras_internals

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
    Each call of the model, of `predict` or of a `tf.function` sees one step in all its weights.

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
        lock: Is held while the model changes, and not while files are read. A request that makes
            several calls sees one step in all of them if it holds this lock too.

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
    background.finish()

    def read() -> Any:
        store, name = together.on_every_rank(_OP, lambda: choosing.choose(path, step))
        name = together.all_gather(_OP, name)[0]
        return together.on_every_rank(_OP, lambda: read_from(store, name))

    def read_from(store: Directory, name: str) -> Any:
        # Tables alone may be replaced at any time, as they may be assigned to.
        watch = between_steps.Watch(model, "restored") if tables is None else None
        newest = Checkpoint.at(store.folder(name))
        arguments.table_names(tables, [table.name for table in own], "The model")
        plan = RestorePlan(model, own, newest, tables, skip_mismatch, with_optimizer=not rows_only)
        statistics.check_traces(model, plan.values)
        with progress.shown("Restoring", "bytes"):
            catch_up = CatchUp(store, newest, plan.tables, rows_only, skip_mismatch)
        if watch is not None:
            watch.check()
        return watch, store.path, name, newest.manifest, plan, catch_up, catch_up.lost()

    watch, source, name, saved, plan, catch_up, lost = choosing.keeping_up(path, step, read)
    parts = requests.parts_of_layer(model)
    with lock or contextlib.nullcontext(), gate.changing(model.name, parts):
        together.on_every_rank(_OP, lambda: catch_up.apply(tables is None, plan.has_optimizer))
        for variable, value in plan.values:
            variable.assign(value)
        for layer, entries in plan.vocabularies:
            vocabularies.fill(layer, entries)
        if plan.values:
            keras_internals.refresh_constants(model)
    if watch is not None and (step_guard.is_stepping(model) or catch_up.has_been_trained()):
        raise watch.refusal("It may now hold parts of two steps, so restore it again. ")
    if tables is None:
        lost = sorted(set().union(*together.all_gather(_OP, [*plan.lost, *lost])))
        history = lineage.history_of(model)
        history.restored(source, name, saved if plan.is_whole and not lost else None)
        history.leftovers = lineage.Leftovers(
            lineage.key_of(source),
            saved.step,
            lineage.steps_of(model, own),
            plan.spare_optimizer,
            [] if skip_mismatch else lost,
        )
    return saved.step
