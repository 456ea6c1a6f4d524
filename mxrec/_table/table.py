"""`layer.table`."""

import copy
import dataclasses
import os
import warnings
from collections.abc import Mapping
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf

from mxrec._bags import id_types as wiring
from mxrec._bags.ids import as_bags, as_keys, as_tensor, map_ids
from mxrec._base import arguments
from mxrec._config.table_config import TableConfig
from mxrec._config.thresholds import Thresholds
from mxrec._export import stock_ops
from mxrec._recsdk.saved_tables import SavedByRecsdk
from mxrec._table import exchanges, table_state
from mxrec._table.feature import Feature
from mxrec._table.lookup import contains, look_up
from mxrec._table.resource import TableResource
from mxrec._tf import tf_internals
from mxrec._tf.autograph import do_not_convert
from mxrec._tf.library import ops

_PRIVATE_STATS = "reads", "misses", "table_seed", "version", "delta_base", "left_out"


@dataclasses.dataclass(frozen=True)
class Held:
    """A checkpoint that a table holds, for as long as it stays at `version`."""

    checkpoint: int  # its id
    number: int  # the table's, in it
    version: int
    rows_only: bool = False
    changed: list[int] | None = None  # the times of its files, if the table has read them
    # What the table could not hold of it, in words.
    lost: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)


class Table(TableResource):
    """The rows behind a `SparseEmbedding`, reached as `layer.table`.

    Every method works eagerly and in `tf.function`, and from any thread. Keys are integers or
    strings, as in the layer.

    >>> table = mxrec.SparseEmbedding(2).table
    >>> table.assign([7], [[1.0, 2.0]])
    >>> table.lookup([7, 8]).numpy().tolist()
    [[1.0, 2.0], [0.0, 0.0]]
    """

    def __init__(self, config: TableConfig) -> None:
        super().__init__(config)
        # What the user calls it: a name that Keras did not make up, and its features.
        self._labels: dict[str, set[str]] = {"name": set(), "features": set()}
        self._held: Held | None = None
        # Whether it has taken an eager step that the rest of its model has not.
        self._is_mid_step = False
        # Whether the Keras file that is being loaded is known to have its rows in its place.
        self._is_placed = False
        self._saved_rate: float | None = None  # of its own optimizer, in the last file loaded

    @property
    def optimizer(self) -> keras.optimizers.Optimizer | None:
        """The table's own optimizer, or None if it follows the model's."""
        return self._config.optimizer.source

    @do_not_convert
    def reset_optimizer(self) -> None:
        """Drops the optimizer's state and the step count, and keeps the rows.

        A table that follows the model's optimizer then holds values alone, until its next step.
        """
        ops.mxrec_table_reset_optimizer(self.resource_handle)

    @do_not_convert
    def size(self) -> tf.Tensor:
        """The number of keys that have a row."""
        return self._stats().keys

    @do_not_convert
    def lookup(self, keys: Any) -> Any:
        """The keys' rows, as the layer reads them in inference without a combiner."""
        bags = as_bags(self._as_ids(keys), None, pooled=False)
        return look_up([Feature(self, bags)])[0]

    @do_not_convert
    def contains(self, keys: Any) -> Any:
        """Whether each key has a row, in the structure of `keys`. It inserts and counts nothing."""
        return map_ids(lambda ids: contains(self, as_keys(ids)), self._as_ids(keys))

    @do_not_convert
    def usage(self, keys: Any) -> Any:
        """Each key's score, as float64 in the structure of `keys`. The lowest is evicted first.

        Under `when_full="lfu"` it is the aged count of the key's occurrences, and under `"lru"` the
        number of the last step or `assign` that named it. A key without a row has 0.
        """
        self._require_scores("usage")

        def scores(ids: tf.Tensor) -> tf.Tensor:
            return exchanges.ask_owners("usage", self, as_keys(ids), ops.mxrec_table_usage)

        return map_ids(scores, self._as_ids(keys))

    @do_not_convert
    def assign(self, keys: Any, values: Any) -> None:
        """Sets rows. `values` has the shape of `keys` plus `[dim]`.

        A key that has a row keeps its optimizer state. A repeated key takes its last values, and
        `padding_idx`, which is never stored, is passed over.
        """
        values = tf.cast(as_tensor(values, tf.float32), tf.float32)
        ids = self._as_ids(keys)
        strings = [ids] if self._config.keep_strings and ids.dtype == tf.string else []
        self._assign(as_keys(ids), values, *strings)

    @do_not_convert
    def remove(self, keys: Any) -> None:
        """Forgets keys, with their optimizer state and counts. Absent keys are passed over."""
        self._remove(as_keys(self._as_ids(keys)))

    @do_not_convert
    def export(self, strings: bool = False) -> tuple[tf.Tensor, tf.Tensor]:
        """Every key, `[size]`, and its row, `[size, dim]`.

        With `strings`, a table that has `keep_strings` gives the string ids in place of their keys.
        """
        config = self._config
        if arguments.boolean("strings", strings) and not config.keep_strings:
            raise ValueError(
                f"Table '{config.name}' has only the hashes of its ids. Create its layer with "
                "keep_strings=True, or call export() for the hashes."
            )
        export = ops.mxrec_table_export_strings if strings else ops.mxrec_table_export
        return tuple(export(self.resource_handle, dim=config.dim))

    @do_not_convert
    def sample(self, count: int = 4096) -> tuple[tf.Tensor, tf.Tensor]:
        """Like `export()`, for at most `count` keys that are spread evenly over the table."""
        count = arguments.integer("count", count, low=0)
        return tuple(ops.mxrec_table_sample(self.resource_handle, count, dim=self._config.dim))

    @do_not_convert
    def evict(self) -> tf.Tensor:
        """Removes each key not trained for `eviction_threshold`. Returns how many had a row."""
        return ops.mxrec_table_evict(self.resource_handle)

    @do_not_convert
    def shrink(self, n: Any) -> tf.Tensor:
        """Keeps the `n` keys of the highest `usage`, and frees memory. Returns how many it evicted.

        Padding keys stay, and count among the `n`. Under mpirun `n` is for the whole table, and
        each rank keeps its slice.
        """
        self._require_scores("shrink")
        is_tensor = tf.is_tensor(n) and n.dtype.is_integer
        keep = tf.cast(n if is_tensor else np.int64(arguments.integer("n", n, low=0)), tf.int64)
        shard, shards = self._shard()
        # Every rank is to refuse a negative one.
        own = tf.where(keep < 0, keep, (keep - shard - 1) // shards + 1)
        return ops.mxrec_table_shrink(self.resource_handle, own)

    @do_not_convert
    def set_clock(self, now: Any) -> None:
        """Sets the clock that eviction reads, to repair it or to let it take a long jump.

        Keys last trained after `now` then count from `now`.
        """
        ops.mxrec_table_set_clock(self.resource_handle, now)

    @do_not_convert
    def stats(self) -> dict[str, Any]:
        """Counts that describe the table: Python numbers eagerly, tensors in a graph."""
        counts = self._stats()._asdict()
        counts["cache_hit_rate"] = 1 - counts["misses"] / tf.maximum(counts["reads"], 1)
        counts |= ops.mxrec_table_more_stats(self.resource_handle)._asdict()
        stats = {name: n for name, n in counts.items() if name not in _PRIVATE_STATS}
        if tf.executing_eagerly():
            return {name: value.numpy().item() for name, value in stats.items()}
        return stats

    def import_recsdk(
        self,
        directory: str | os.PathLike[str],
        *,
        step: int | None = None,
        skip_mismatch: bool = False,
    ) -> None:
        """Assigns the rows of a table that Ascend RecSDK saved. It runs eagerly.

        Args:
            directory: Holds the folders `key` and `embedding`. Every slice is read, with the state
                of the table's optimizer.
            step: How many steps that state has taken. Defaults to N in the name of the folder
                above, `sparse-model-N`.
            skip_mismatch: Import the rest, though rows on SSD or optimizer state cannot be read.
        """
        step = arguments.optional_integer("step", step, low=0)
        with tf.init_scope():
            saved = SavedByRecsdk(directory, self._config, table_state.rule_of(self), step)
            if saved.left_out and not arguments.boolean("skip_mismatch", skip_mismatch):
                raise ValueError(
                    f"Table '{self._config.name}' cannot import {' Nor '.join(saved.left_out)} To "
                    "import the rest, pass skip_mismatch=True."
                )
            staged = self._copy(self._config)
            saved.read_into(staged)
            if excess := int(staged._stats().evicted - self._stats().evicted):
                size, argument = self._config.capacity
                message = (
                    f"Table '{self._config.name}' has {argument}={size}, and an import evicts no "
                    f"key. Raise that size, or shrink the table by {excess:,} keys."
                )
                raise tf.errors.ResourceExhaustedError(None, None, message)
            self._adopt(staged)

    def _require_scores(self, method: str) -> None:
        config = self._config
        if not config.evicts:
            raise ValueError(
                f"Table '{config.name}' keeps no scores, which `{method}` needs. Create its layer "
                "with when_full='lru' or 'lfu', and a vocabulary size."
            )
        if stock_ops.are_required():
            raise ValueError(
                f"An export of table '{config.name}' has no scores. Leave `{method}` out of it."
            )

    def _left_out(self) -> int:
        """The rows that the last restore had no room for."""
        return int(ops.mxrec_table_more_stats(self.resource_handle).left_out)

    def _warn_of_left_out(self, count: Any = None) -> None:
        if count is None:
            count = self._left_out()
        if count:
            size, argument = self._config.capacity
            where = "its slice of " * (self._shards > 1)
            warnings.warn(
                f"Table '{self._config.name}' has {where}{argument}={size}, and evicted "
                f"{int(count):,} of the rows that it was given, the least used first. Raise that "
                "size to keep them.",
                stacklevel=3,
            )

    def _assign(self, keys: tf.Tensor, values: tf.Tensor, *strings: tf.Tensor) -> None:
        assign = ops.mxrec_table_assign_with_strings if strings else ops.mxrec_table_assign
        assign(self.resource_handle, keys, values, *strings)

    def _remove(self, keys: tf.Tensor) -> None:
        ops.mxrec_table_remove(self.resource_handle, keys)

    def _own_part(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """What belongs on this rank of a saved table, or of a piece of one."""
        return state

    def _stage(self, rows_only: bool, for_deltas: bool) -> "Table":
        """An empty table to read a checkpoint into. See MxrecTableStage."""
        staged = copy.copy(self)
        with tf.device("CPU"):
            staged._resource_handle = ops.mxrec_table_stage(
                self.resource_handle, rows_only=rows_only, for_deltas=for_deltas
            )
        return staged

    def _copy(self, config: TableConfig) -> "Table":
        """New contents are staged in another table, so that a failure leaves this one as it is."""
        staged = type(self)(config)
        for piece in table_state.pieces(self):
            table_state.merge(staged, piece, "piece")
        return staged

    def _adopt(self, staged: "Table", checkpoint: int = 0) -> None:
        ops.mxrec_table_adopt(self.resource_handle, staged.resource_handle, checkpoint)
        self._config = staged._config

    def _set_thresholds(self, thresholds: Thresholds) -> None:
        if thresholds != self._config.thresholds:
            with tf.init_scope():
                self._adopt(self._copy(dataclasses.replace(self._config, thresholds=thresholds)))

    def _snapshot(self) -> dict[str, tf.Tensor]:
        """This rank's whole state."""
        return table_state.save(self)

    def _restore(
        self, state: Mapping[str, Any], is_own: bool = False, keeps_state: bool = False
    ) -> None:
        """Replaces this rank's state with its part of a table's or, if `is_own`, with all that."""
        if not self._config.is_save:
            return
        rate = table_state.restore(self, state, dict if is_own else self._own_part, keeps_state)
        if tf.executing_eagerly():
            self._saved_rate, self._is_mid_step = float(np.asarray(rate)), False
            self._warn_of_left_out()

    def _take_saved_rate(self) -> None:
        """For a load that has restored the model's optimizer, whose rate is then the file's too."""
        table_state.set_learning_rate(self._config, self._saved_rate)

    def _stats(self) -> Any:
        return ops.mxrec_table_stats(self.resource_handle)

    def _seed(self) -> int:
        """Read from the table, since loading weights replaces it."""
        with tf.init_scope():
            return int(self._stats().table_seed)

    def _check_whole(self) -> None:
        """Raises unless one process's file can hold the table."""
        self._check_between_steps()

    def _check_between_steps(self) -> None:
        if self._is_mid_step:
            message = (
                f"Table '{self._config.name}' has taken a step that was cut short before the rest "
                "of its model had. Finish another step first, or restore the model."
            )
            raise tf.errors.FailedPreconditionError(None, None, message)

    def _as_ids(self, ids: Any) -> Any:
        return wiring.checked_ids(as_tensor(ids, tf.int64), self._config.name)

    # A copy of the attributes would share the C++ table. That is only what TensorFlow wants of a
    # shallow one.

    def __copy__(self) -> "Table":
        copied = object.__new__(type(self))
        copied.__dict__.update(vars(self))
        return copied

    def __deepcopy__(self, _memo: Any) -> "Table":
        return self._copy(self._config)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"Table '{self._config.name}' cannot be pickled apart from its layer. Pickle the "
            "layer, or the result of its get_weights()."
        )

    # The rest is what TensorFlow asks of a resource that it can checkpoint.

    @do_not_convert
    def _copy_trackable_to_cpu(self, object_map: Any) -> None:
        """An asynchronous checkpoint writes this copy, while training goes on."""
        self._check_whole()
        if self not in object_map:
            with tf.init_scope():
                object_map[self] = type(self)(self._config)
        if self._config.is_save:
            table_state.merge(object_map[self], self._snapshot(), "whole")

    @do_not_convert
    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        self._check_whole()
        state, saved = self._snapshot(), tf_internals.names_being_restored()
        return state if saved is None or not state else table_state.with_extras(state, saved)

    @do_not_convert
    def _restore_from_tensors(self, restored_tensors: Mapping[str, Any]) -> None:
        self._restore(restored_tensors)
