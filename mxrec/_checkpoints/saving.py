"""`save_checkpoint`."""

import contextlib
import dataclasses
import math
import os
import secrets
from typing import Any

import keras
import tensorflow as tf

from mxrec import _arguments, _files, _internals, _table_state
from mxrec._anchor import dense_variables, tables_of
from mxrec._checkpoints import blocks, manifest
from mxrec._checkpoints.directory import Directory
from mxrec._checkpoints.manifest import Manifest, SavedTable, Shard
from mxrec._library import ops
from mxrec._table import Table
from mxrec.distributed import _averaging, _together

# A restore reads every delta since the last full checkpoint, and none of them can be deleted.
MOST_DELTAS = 64

_OP = "save_checkpoint"


def save_checkpoint(
    model: keras.Layer,
    directory: str | os.PathLike[str],
    *,
    delta: bool = False,
    max_to_keep: int | None = 3,
) -> str:
    """Saves a model's tables, dense weights and optimizer, in bounded memory and atomically.

    Under mpirun every rank calls it, with a directory that all of them share.

    Args:
        model: A built model or layer.
        directory: Where the checkpoints lie: local, or on any file system that TensorFlow has.
        delta: Save only the rows changed and the keys removed since the directory's newest
            checkpoint. The save is a full one if this model did not save or restore that
            checkpoint last, and after 64 deltas in a row.
        max_to_keep: How many of the newest checkpoints stay, with those that they build on. None
            keeps all.

    Returns:
        The new checkpoint's folder.
    """
    delta, max_to_keep = _arguments.boolean("delta", delta), check_max_to_keep(max_to_keep)
    store = Directory(_files.path_of(directory))
    if _together.rank_and_size()[1] > 1 and _internals.is_accumulating(optimizer_of(model)):
        raise RuntimeError(
            "Under mpirun a checkpoint cannot be saved in the middle of a gradient accumulation. "
            "Save after a multiple of gradient_accumulation_steps, as the Checkpoint callback does."
        )
    tables = saved_tables(model)
    _averaging.check_model(model)
    stats = [table._stats() for table in tables]
    bases = _together.gather(_OP, [int(each.delta_base) for each in stats])
    base = {each for rank in bases for each in rank} if delta else set()
    name, new_id, parent, parent_id = _together.on_first_rank(
        _OP, lambda: _begin(store, tables, base)
    )
    folder = store.folder(name)

    def commit(shards: list[list[Any]]) -> None:
        saved = [
            _describe(table, stats[i], [rank[i] for rank in shards[: table._shards]])
            for i, table in enumerate(tables)
        ]
        optimizer, variables = optimizer_of(model), dense_variables(model.variables)
        stepping = optimizer is not None and optimizer.built
        everything = variables + (optimizer.variables if stepping else [])
        dense = blocks.write(folder, "dense.bin", ({"value": v.numpy()} for v in everything))
        step = int(optimizer.iterations) if stepping else max((t.steps for t in saved), default=0)
        store.commit(name, Manifest(new_id, step, parent, parent_id, saved, dense, len(variables)))

    def write_shards() -> list[Any]:
        return [
            _write_shard(folder, i, t, stats[i], parent is not None) for i, t in enumerate(tables)
        ]

    try:
        shards = _together.gather(_OP, _together.on_every_rank(_OP, write_shards))
        _together.on_first_rank(_OP, lambda: commit(shards))
    except Exception as error:
        # Gives the space back now. Whatever is left, the next save clears away.
        if _together.rank_and_size()[0] == 0:
            with contextlib.suppress(tf.errors.OpError):
                store.delete(name)
        if isinstance(error, tf.errors.ResourceExhaustedError | tf.errors.OutOfRangeError):
            message = f"{error.message}. Earlier checkpoints are whole. Make room, and save again."
            raise tf.errors.ResourceExhaustedError(None, None, message) from error
        raise
    for table, each in zip(tables, stats, strict=True):
        ops.mxrec_table_mark_saved(table.resource_handle, new_id, each.version)
    if max_to_keep is not None:
        _together.on_first_rank(_OP, lambda: store.keep_newest(max_to_keep))
    return folder


def check_max_to_keep(value: Any) -> int | None:
    return _arguments.optional_integer("max_to_keep", value, low=1)


def saved_tables(model: keras.Layer) -> list[Table]:
    if not isinstance(model, keras.Layer):
        raise TypeError(f"`model` must be a Keras model or layer. Received: {model!r}")
    if not tf.executing_eagerly():
        raise RuntimeError("Checkpoints are saved and restored eagerly, outside tf.function.")
    return [table for table in tables_of(model) if table._config.is_save]


def optimizer_of(model: keras.Layer) -> Any:
    return getattr(model, "optimizer", None)


def _begin(store: Directory, tables: list[Table], bases: set[int]) -> list[Any]:
    """The new checkpoint's name and id, and its parent's if a delta can follow one."""
    parent: list[Any] = [None, None]
    if len(bases) == 1 and (names := store.finished_names()):
        with contextlib.suppress(tf.errors.DataLossError):
            chain = store.chain(names[0])
            newest = chain[-1].manifest
            same = [saved.name for saved in newest.tables] == [t._config.name for t in tables]
            if same and bases == {newest.id} and len(chain) <= MOST_DELTAS:
                parent = [names[0], newest.id]
    return [store.begin(), 1 + secrets.randbits(52), *parent]


def _write_shard(folder: str, number: int, table: Table, stats: Any, delta: bool) -> Any:
    rank = _together.rank_and_size()[0]
    if rank >= table._shards:
        return None
    if not tf.io.gfile.exists(folder):
        raise ValueError(f"Rank {rank} cannot see {folder}. Use a directory that all ranks share.")
    pieces = _table_state.pieces(table.resource_handle, delta=delta, version=int(stats.version))
    file = blocks.write(folder, f"table-{number}-shard-{rank}.bin", pieces)
    return dataclasses.asdict(Shard(file, int(stats.keys), int(stats.pending_keys)))


def _describe(table: Table, stats: Any, shards: list[Any]) -> SavedTable:
    config = table._config
    rate = float(_table_state.learning_rate(config))
    return SavedTable(
        config.name,
        config.dim,
        config.optimizer.rule,
        rate if math.isfinite(rate) else None,
        int(stats.steps),
        manifest.parse(list[Shard], shards),
    )
