"""`restore_checkpoint`."""

import collections
import os
import re
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mxrec import _arguments, _files, _internals, _table_state
from mxrec._anchor import dense_variables
from mxrec._checkpoints import blocks, manifest
from mxrec._checkpoints.directory import Checkpoint, Directory
from mxrec._checkpoints.saving import optimizer_of, saved_tables
from mxrec._table import Table
from mxrec.distributed import _together

_OP = "restore_checkpoint"


def restore_checkpoint(
    model: keras.Layer,
    directory: str | os.PathLike[str],
    *,
    step: int | None = None,
    tables: Sequence[str] | None = None,
) -> int:
    """Restores what `save_checkpoint` saved, on any number of ranks and in any storage mode.

    Everything is read and checked before the model changes, so a table that already has rows holds
    both sets for a moment.

    Args:
        model: A built model or layer. If it is compiled, its optimizer is restored too.
        directory: The one given to `save_checkpoint`.
        step: The checkpoint's step: the optimizer's `iterations` when it was saved. Defaults to
            the newest checkpoint.
        tables: The names of the only tables to restore. Dense weights then stay as they are.

    Returns:
        The checkpoint's step.

    Raises:
        tf.errors.NotFoundError: If there is no such checkpoint.
        tf.errors.DataLossError: If it is damaged or incomplete.
        ValueError: If it does not fit the model.
    """
    step = _arguments.optional_integer("step", step, low=0)
    store, own = Directory(_files.path_of(directory)), saved_tables(model)
    name = _together.on_every_rank(_OP, lambda: _choose(store, step))
    name = _together.gather(_OP, name)[0]

    def read() -> Any:
        chain = store.chain(name)
        newest = chain[-1].manifest
        pairs = _match(own, [saved.name for saved in newest.tables], tables)
        for table, number in pairs:
            _table_state.check_dim(table._config, (newest.tables[number].dim,))
        dense = _read_dense(model, chain[-1]) if tables is None else []
        return newest, dense, [(t, newest.tables[n], _stage(t, chain, n)) for t, n in pairs]

    newest, dense, staged = _together.on_every_rank(_OP, read)
    for table, saved, contents in staged:
        continues = _table_state.has_optimizer(table._config, saved.optimizer)
        table._adopt(contents, newest.id if continues and tables is None else 0)
        if continues and tables is None and saved.learning_rate is not None:
            _table_state.set_learning_rate(table._config, saved.learning_rate)
    for variable, value in dense:
        variable.assign(value)
    if dense and _internals.refresh_constants(model):
        for kind in ("train", "test", "predict"):
            if getattr(model, f"{kind}_function", None) is not None:
                getattr(model, f"make_{kind}_function")(force=True)
    return newest.step


def _choose(store: Directory, step: int | None) -> str:
    finished, steps, damage = store.finished_names(), [], None
    if finished and step is None:
        return finished[0]
    for name in finished:
        try:
            steps.append(manifest.read(store.folder(name)).step)
        except tf.errors.DataLossError as error:
            damage = damage or error
            continue
        if steps[-1] == step:
            return name
    if damage is not None:
        raise damage
    if not finished and (names := store.names()):
        path = f"{store.folder(names[0])}/{manifest.NAME}"
        raise _files.damaged(path, "is missing: that save never finished, and there is no other")
    others = f" of step {step}. It has the steps {sorted(steps)}" if steps else ""
    raise tf.errors.NotFoundError(None, None, f"{store.path} holds no checkpoint{others}.")


def _labels(names: Sequence[str]) -> list[tuple[str, int]]:
    """Keras numbers unnamed layers through the whole process, so those count by their order."""
    seen: collections.Counter[str] = collections.Counter()
    labels = []
    for name in names:
        stem = re.sub(r"^(sparse_embedding)_\d+$", r"\1", name)
        labels.append((stem, seen[stem]))
        seen[stem] += 1
    return labels


def _match(own: list[Table], saved: list[str], wanted: Any) -> list[tuple[Table, int]]:
    """Each table to restore, with its number in the checkpoint."""
    names = [table._config.name for table in own]
    numbers = {label: number for number, label in enumerate(_labels(saved))}
    if wanted is None:
        if set(numbers) != set(_labels(names)):
            raise ValueError(
                f"The checkpoint has the tables {saved}, but the model has {names}. Name those to "
                "restore in `tables`."
            )
    elif isinstance(wanted, str) or not all(isinstance(name, str) for name in wanted):
        raise TypeError(f"`tables` must be a list of table names. Received: tables={wanted!r}")
    elif unknown := set(wanted) - set(names):
        raise ValueError(f"The model has no table {sorted(unknown)} to restore. It has {names}.")
    pairs = []
    for table, name, label in zip(own, names, _labels(names), strict=True):
        if wanted is None or name in wanted:
            if label not in numbers:
                raise ValueError(f"The checkpoint has no table '{name}'. It has {saved}.")
            pairs.append((table, numbers[label]))
    return pairs


def _read_dense(model: keras.Layer, checkpoint: Checkpoint) -> list[tuple[Any, np.ndarray]]:
    values = [block["value"] for block in blocks.read(checkpoint.folder, checkpoint.manifest.dense)]
    count, optimizer = checkpoint.manifest.model_variables, optimizer_of(model)
    way_out = "Build the same model first, or name the tables to restore in `tables`."
    pairs = _paired(dense_variables(model.variables), values[:count], "model", way_out)
    if optimizer is not None and values[count:]:
        if not optimizer.built:
            optimizer.build(model.trainable_variables)
        way_out = "To train on with another optimizer, restore before you compile."
        pairs += _paired(optimizer.variables, values[count:], "optimizer", way_out)
    return pairs


def _paired(variables: list[Any], values: list[np.ndarray], owner: str, way_out: str) -> list[Any]:
    if len(variables) != len(values):
        raise ValueError(
            f"The {owner} has {len(variables)} dense variables, but was saved with {len(values)}. "
            + way_out
        )
    for variable, value in zip(variables, values, strict=True):
        if tuple(variable.shape) != value.shape:
            raise ValueError(
                f"The {owner}'s variable '{variable.path}' has shape {tuple(variable.shape)}, but "
                f"was saved with {value.shape}. {way_out}"
            )
    return list(zip(variables, values, strict=True))


def _stage(table: Table, chain: list[Checkpoint], number: int) -> Table:
    staged = type(table)(table._config)
    shard, shards = table._shard()
    for checkpoint in chain:
        saved = checkpoint.manifest.tables[number].shards
        kind = "piece" if checkpoint.manifest.parent is None else "delta"
        # What all shards have counted goes to the first, so that the sums stay true.
        resharded, counted = len(saved) != shards, np.zeros(2, np.int64)
        for each in saved if resharded else [saved[shard]]:
            last: dict[str, Any] = {}
            for last in blocks.read(checkpoint.folder, each.file):
                if last.keys() != set(_table_state.FIELDS):
                    break
                own = staged._own_part(last) if resharded else last
                if checkpoint is not chain[-1]:
                    own = _table_state.without_gradients(own)
                _table_state.merge(staged.resource_handle, own, kind)
            if last.keys() != set(_table_state.FIELDS):
                raise _files.damaged(f"{checkpoint.folder}/{each.file.name}", "holds no table")
            counted += last["counters"][_table_state.SHARD_COUNTERS]
        if resharded:
            _table_state.set_shard_counters(staged.resource_handle, last, counted * (shard == 0))
    return staged
