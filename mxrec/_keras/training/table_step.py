"""One step of some tables, by their anchors' gradients."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mxrec._comm.world import current_world, joined_world
from mxrec._config.table_config import SUM_OF_RANKS
from mxrec._keras.training.keras_step import Scaling
from mxrec._table.core import TableCore
from mxrec._table.optimizer_state import follow
from mxrec._tf import keras_internals, tapes
from mxrec._tf.in_turn import in_turn, numpy_in_turn
from mxrec._tf.library import ops
from mxrec.optimizers import ModelLearningRate

# A table with no optimizer of its own has this rate when no Keras optimizer takes the step.
_DEFAULT_RATE = 0.001


@dataclasses.dataclass(frozen=True)
class TableUpdate:
    """A table, with the gradient that it is to step by."""

    table: TableCore
    anchor: Any
    ticket: tf.Tensor


def exchange(
    updates: Sequence[TableUpdate], scaling: Scaling, dense: Any = ()
) -> tuple[Any, tf.Tensor]:
    """Sends gradients to the ranks that own their rows, and meanwhile sums `dense` over all ranks.

    Returns the messages that have arrived, and that sum.
    """
    tables = [update.table for update in updates]
    return in_turn(
        ops.mxrec_table_exchange_gradients,
        [table.handle for table in tables],
        list(map(_ticket_to_send, updates)),
        dense=tf.convert_to_tensor(dense),
        replicated=[table.shards == 1 for table in tables],
        narrow=[table.config.sends_16_bits for table in tables],
        ranks=joined_world().size,
        **vars(scaling),
    )


def _ticket_to_send(update: TableUpdate) -> tf.Tensor:
    """Scales the ticket of a table that wants the ranks' sum, since the owner takes their mean."""
    sums = update.table.config.all2all_gradients_op == SUM_OF_RANKS
    return update.ticket * joined_world().size if sums else update.ticket


class TableStep:
    """One step of some tables.

    Under mpirun the constructor exchanges the gradients, unless it is given the `messages` of an
    earlier exchange.

    `optimizers` are the model's, innermost first. If there are none, `model_rate` takes the place
    of their learning rate.
    """

    def __init__(
        self,
        updates: Sequence[TableUpdate],
        scaling: Scaling,
        optimizers: Sequence[keras.optimizers.Optimizer] = (),
        model_rate: Any = None,
        messages: Any = None,
    ) -> None:
        self.tables = tables = [update.table for update in updates]
        with tf.init_scope():
            for table in tables:
                table.config.optimizer.check_unchanged(table.name)
        if followers := [table for table in tables if table.config.optimizer.follows]:
            follow(followers, optimizers[0] if optimizers else None)
        # A schedule of the model's is computed once, however many tables follow it.
        followed = followers and _followed_rate(optimizers, model_rate)
        rates = (
            followed
            if t.config.optimizer.source is None
            else _own_rate(t, scaling, optimizers, model_rate)
            for t in tables
        )
        values = tapes.read_all([r.value if isinstance(r, keras.Variable) else r for r in rates])
        self._settings = {
            "learning_rates": [tf.cast(rate, tf.float32) for rate in values],
            "decays": [_decays(update, optimizers) for update in updates],
        }
        self._world = current_world()
        self._gradients: dict[str, Any] = {"tables": [table.handle for table in tables]}
        if self._world is None:
            self._gradients |= {"tickets": [update.ticket for update in updates], **vars(scaling)}
        else:
            self._gradients["messages"] = messages or exchange(updates, scaling)[0]

    def squared_norms(self, measured: list[bool]) -> tf.Tensor:
        """Returns each table's squared gradient norm in float64, or 0 if it is not `measured`."""
        if (world := self._world) is None:
            return ops.mxrec_table_gradient_norms(measured=measured, **self._gradients)
        own = in_turn(ops.mxrec_table_received_norms, measured=measured, **self._gradients)
        # Every shard adds its part. A replicated table counts only on rank 0.
        counted = [table.shards > 1 or world.rank == 0 for table in self.tables]

        def add_up(squares: np.ndarray) -> list[np.ndarray]:
            return [world.all_reduce("gradient norms", np.where(counted, squares, 0))]

        return tf.ensure_shape(numpy_in_turn(add_up, [own], [tf.float64])[0], [len(measured)])

    def apply(self, scales: Any, clip_values: list[float]) -> Any:
        """Clips the gradients and steps all the tables with one op. Returns that op."""
        arguments = {
            "scales": scales,
            "clip_values": clip_values,
            **self._gradients,
            **self._settings,
        }
        if self._world is None:
            return ops.mxrec_table_step_v2(**arguments)
        return in_turn(ops.mxrec_table_apply_received, **arguments)


def _followed_rate(optimizers: Sequence[Any], model_rate: Any) -> Any:
    if optimizers:
        return optimizers[0].learning_rate
    return _DEFAULT_RATE if model_rate is None else model_rate


def _own_rate(
    table: TableCore, scaling: Scaling, optimizers: Sequence[Any], model_rate: Any
) -> Any:
    own: Any = table.config.optimizer.source
    rate = keras_internals.learning_rate_source(own)
    if isinstance(rate, ModelLearningRate):
        if not optimizers and model_rate is None:
            raise ValueError(
                f"Table '{table.name}' has a ModelLearningRate, and no Keras optimizer "
                "takes this step. Give apply_table_gradients a `learning_rate`."
            )
        return (
            tf.cast(optimizers[0].learning_rate if optimizers else model_rate, tf.float32)
            * rate.scale
        )
    is_schedule = isinstance(rate, keras.optimizers.schedules.LearningRateSchedule)
    if is_schedule and own not in optimizers[:1]:
        # Uses the table's step count. Nothing advances the `iterations` of a table's own optimizer,
        # and other tables may share that optimizer.
        return rate(scaling.iteration(table.stats().steps))
    return own.learning_rate


def _decays(update: TableUpdate, optimizers: Sequence[Any]) -> bool:
    # "embeddings" is what keras.layers.Embedding calls its weight, so users exclude that name.
    names = "anchor", "embeddings"
    own = update.table.config.optimizer.source
    return not any(
        keras_internals.excludes_from_weight_decay(optimizer, update.anchor, names)
        for optimizer in filter(None, (own, *optimizers))
    )
