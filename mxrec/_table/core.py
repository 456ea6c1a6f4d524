"""A table as the rest of mxrec sees it. `Table` stands in front of it for users."""

import copy
import dataclasses
import warnings
from typing import Any

import numpy as np
import tensorflow as tf

from mxrec._bags import id_types
from mxrec._bags.ids import as_tensor
from mxrec._base.arguments import INT64_MAX
from mxrec._checkpoint import arrays
from mxrec._checkpoint.arrays import Piece
from mxrec._config.table_config import TableConfig, Thresholds
from mxrec._table import lookup, table_state
from mxrec._table.resource import TableResource
from mxrec._table.retrieval import Search
from mxrec._tf.library import ops


@dataclasses.dataclass(frozen=True)
class Baseline:
    """The checkpoint that a table last saved or restored. It equals that while it has `version`."""

    checkpoint: int  # its id
    number: int  # the table's place in it
    version: int
    rows_only: bool = False
    changed: list[int] | None = None  # the times of its files, if the table has read them
    # The parts of the checkpoint that the table could not take, in words.
    lost: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)
    # Rows that the table had no room for may fit after a delta, so only a whole restore finds them.
    has_every_row: bool = dataclasses.field(default=True, compare=False)


class TableCore(TableResource):
    """A table in one process. `DistributedTable` extends it to many ranks."""

    is_frozen = False
    look_up = staticmethod(lookup.run)

    def __init__(self, config: TableConfig) -> None:
        super().__init__(config)
        # What the user calls it: a name that Keras did not make up, and its features.
        self.labels: dict[str, set[str]] = {"name": set(), "features": set()}
        self.baseline: Baseline | None = None
        # The ids of the erasures that its contents are known to reflect.
        self.erased: frozenset[int] = frozenset()
        # Whether it has taken an eager step that the rest of its model has not.
        self.is_mid_step = False
        # Whether the Keras file that is being loaded is known to have this table in its place.
        self.is_matched = False
        self.saved_rate: float | None = None  # of its own optimizer, in the last file loaded

    def as_ids(self, ids: Any) -> Any:
        return id_types.checked_ids(as_tensor(ids, tf.int64), self.name)

    def stats(self) -> Any:
        return ops.mxrec_table_stats(self.handle)

    def ask(self, what: str, op: Any, keys: tf.Tensor) -> tf.Tensor:
        """Runs an op that gives one value for each key. `what` names the exchange in traces."""
        return op(self.handle, keys)

    def contains(self, keys: tf.Tensor) -> tf.Tensor:
        return self.ask("contains", ops.mxrec_table_contains, keys)

    def search_shard(self, search: Search) -> Any:
        """Returns the scores, the keys and the strings of this rank's best."""
        return ops.mxrec_table_top_k(self.handle, **vars(search))

    def top_k(self, search: Search) -> tuple[tf.Tensor, tf.Tensor]:
        found = self.search_shard(search)
        return found.scores, found.texts if search.strings else found.keys

    def draw(self, count: Any, power: Any, seed: Any, strings: bool) -> tuple[tf.Tensor, ...]:
        """Returns random keys, their weights, the total weight, and a random number."""
        drawn = ops.mxrec_table_random_keys(self.handle, count, power, seed, strings=strings)
        keys = drawn.texts if strings else drawn.keys
        return keys, drawn.weights, drawn.total_weight, drawn.stream

    def export(self, strings: bool) -> tuple[tf.Tensor, tf.Tensor]:
        export = ops.mxrec_table_export_strings if strings else ops.mxrec_table_export
        return tuple(export(self.handle, dim=self.config.dim))

    def assign(self, keys: tf.Tensor, values: tf.Tensor, *strings: tf.Tensor, **more: Any) -> Any:
        assign = ops.mxrec_table_assign_with_strings if strings else ops.mxrec_table_assign
        return assign(self.handle, keys, values, *strings, **more)

    def remove(self, keys: tf.Tensor) -> None:
        ops.mxrec_table_remove(self.handle, keys)

    def erase(self, sorted_keys: np.ndarray) -> None:
        """Removes keys from this rank, and from the gradients of an unfinished accumulation."""
        ops.mxrec_table_remove(self.handle, sorted_keys)
        # The piece past the table's end has no rows, but has those gradients.
        end = {name: x.numpy() for name, x in table_state.piece_at(self, INT64_MAX, 1)[0].items()}
        if arrays.is_among(end["held_keys"], sorted_keys).any():
            table_state.merge(self, arrays.without_keys(end, sorted_keys), "delta")

    def to_owners(self, what: str, keys: tf.Tensor, *more: tf.Tensor) -> list[tf.Tensor]:
        """Returns the keys that belong on this rank, flat, with their rows of the other tensors."""
        return [tf.reshape(keys, [-1]), *more]

    def owns(self, keys: Any) -> Any:
        """Returns an index that selects the keys which belong on this rank."""
        return slice(None)

    def own_part(self, state: Piece) -> Piece:
        """Returns the part of a saved table, or of a piece of one, that belongs on this rank."""
        return state

    def with_handle(self, handle: tf.Tensor) -> "TableCore":
        other = copy.copy(self)
        other.handle = handle
        return other

    def stage(self, rows_only: bool, for_deltas: bool, spare_rows: int = 0) -> "TableCore":
        """Returns an empty table to read a checkpoint into. See MxrecTableStage."""
        with tf.device("CPU"):
            staged = ops.mxrec_table_stage(
                self.handle, rows_only=rows_only, for_deltas=for_deltas, spare_rows=spare_rows
            )
        return self.with_handle(staged)

    def copy(self, config: TableConfig) -> "TableCore":
        """Returns a new table with these contents. Editing it leaves this one safe from failure."""
        staged = type(self)(config)
        for piece in table_state.pieces(self):
            table_state.merge(staged, piece, "piece")
        return staged

    def adopt(self, staged: "TableCore", checkpoint: int = 0) -> None:
        ops.mxrec_table_adopt(self.handle, staged.handle, checkpoint)
        self.config = staged.config

    def set_admission(self, admission: Thresholds) -> None:
        with tf.init_scope():
            self.adopt(self.copy(dataclasses.replace(self.config, admission=admission)))

    def restore(self, state: Piece, is_own: bool = False, keeps_state: bool = False) -> None:
        """Takes this rank's part of a saved table or, if `is_own`, all of it."""
        if not self.config.is_save:
            return
        if tf.executing_eagerly():
            state = table_state.checked(self.config, state)
        table_state.merge(self, state if is_own else self.own_part(state), "whole", keeps_state)
        self.erased = frozenset()  # These rows may be older than any erasure.
        if tf.executing_eagerly():
            self.saved_rate, self.is_mid_step = float(np.asarray(state["learning_rate"])), False
            self.warn_of_left_out(self.left_out())

    def take_saved_rate(self) -> None:
        """Call it after a load that has restored the model's optimizer too."""
        table_state.set_learning_rate(self.config, self.saved_rate)

    def left_out(self) -> int:
        """Returns the number of rows that the last restore had no room for."""
        return int(ops.mxrec_table_more_stats(self.handle).left_out)

    def warn_of_left_out(self, count: Any) -> None:
        if count:
            size, argument = self.config.capacity
            where = "its slice of " * (self.shards > 1)
            warnings.warn(
                f"Table '{self.name}' has {where}{argument}={size}, and evicted {int(count):,} of "
                "the rows that it was given, the least used first. Raise that size to keep them.",
                stacklevel=3,
            )

    def check_whole(self) -> None:
        """Raises unless the file of one process can hold the table."""
        self.check_between_steps()

    def check_between_steps(self) -> None:
        if self.is_mid_step:
            message = (
                f"Table '{self.name}' has taken a step that was cut short before the rest of its "
                "model had. Finish another step first, or restore the model."
            )
            raise tf.errors.FailedPreconditionError(None, None, message)
