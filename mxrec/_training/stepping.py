"""Steps tables by their anchors' gradients."""

import dataclasses
import threading
import warnings
import weakref
from collections.abc import Sequence
from types import FrameType
from typing import Any

import keras
import tensorflow as tf

from mxrec._comm.world import current_world
from mxrec._table import exchanges
from mxrec._table.table import Table
from mxrec._tf import keras_internals
from mxrec._tf.library import ops
from mxrec._training import averaging, keras_check, keras_step
from mxrec._training.keras_step import KerasStep, Scaling


@dataclasses.dataclass(frozen=True)
class Claim:
    table: Table
    anchor: Any
    ticket: tf.Tensor


def step(
    claims: Sequence[Claim], scaling: Scaling, optimizers: Sequence[keras.optimizers.Optimizer] = ()
) -> None:
    """Steps all the tables with one op. `optimizers` are the model's, innermost first."""
    tables = [claim.table for claim in claims]
    with tf.init_scope():
        for table in tables:
            table._config.optimizer.check_unchanged(table._config.name)
    check_strategy(tables[0]._config.name)
    rates = [tf.cast(_learning_rate(table, scaling, optimizers), tf.float32) for table in tables]
    decays = [_decays(claim, optimizers) for claim in claims]
    handles = [table.resource_handle for table in tables]
    claimed = {"tables": handles, "tickets": [claim.ticket for claim in claims], **vars(scaling)}
    if (world := current_world()) is None:
        ops.mxrec_table_step(learning_rates=rates, decays=decays, **claimed)
        return
    replicated = [table._shards == 1 for table in tables]
    outgoing = ops.mxrec_table_send_gradients(replicated=replicated, ranks=world.size, **claimed)
    incoming = exchanges.all_to_all("gradients", tables, outgoing)
    ops.mxrec_table_apply_gradients(*incoming, handles, rates, decays=decays)


def _learning_rate(table: Table, scaling: Scaling, optimizers: Sequence[Any]) -> Any:
    rate = keras_internals.learning_rate_source(table.optimizer)
    is_schedule = isinstance(rate, keras.optimizers.schedules.LearningRateSchedule)
    if is_schedule and table.optimizer not in optimizers[:1]:
        # Nothing advances that optimizer's own count, and other tables may share it.
        return rate(scaling.iteration(table._stats().steps))
    return table.optimizer.learning_rate


def _decays(claim: Claim, optimizers: Sequence[Any]) -> bool:
    # The second is what keras.layers.Embedding calls its weight.
    names = "anchor", "embeddings"
    return not claim.table._config.optimizer.hyperparameters["weight_decay"] or not any(
        keras_internals.excludes_from_weight_decay(optimizer, claim.anchor, names)
        for optimizer in (claim.table.optimizer, *optimizers)
    )


@dataclasses.dataclass
class _Unfinished:
    step: KerasStep
    anchors: int
    claims: list[Claim] = dataclasses.field(default_factory=list)


_thread = threading.local()
_clipping: "weakref.WeakSet[keras.optimizers.Optimizer]" = weakref.WeakSet()


def hand_over(frame: FrameType, claim: Claim) -> None:
    """Keras hands over the anchors' tickets in turn. With the last, all the tables step."""
    unfinished, _thread.unfinished = getattr(_thread, "unfinished", None), None
    if unfinished is None or unfinished.step.frame is not frame:
        unfinished = _begin(frame, claim)
    unfinished.claims.append(_counted_once(claim, unfinished.step))
    if len(unfinished.claims) < unfinished.anchors:
        _thread.unfinished = unfinished
    else:
        step(unfinished.claims, unfinished.step.scaling, unfinished.step.optimizers)


def _begin(frame: FrameType, first: Claim) -> _Unfinished:
    keras_check.require_known_habits(first.table._config.name)
    found = keras_step.recognise(frame, first.table._config.name)
    anchors = [variable for _, variable in found.pairs if type(variable) is type(first.anchor)]
    # A loss scale decides whether to step at all, which the ranks must agree on too.
    if current_world() and (len(anchors) < len(found.pairs) or len(found.optimizers) > 1):
        averaging.require_averaging(found.optimizers[-1])
    inner = found.optimizers[0]
    if (clipping := found.clipping()) and inner not in _clipping:
        _clipping.add(inner)
        names = ", ".join(f"'{anchor._table._config.name}'" for anchor in anchors)
        warnings.warn(
            f"{clipping} on the model's optimizer clips dense weights only, and not the rows of "
            f"{names}. To clip those, pass the lookup's output through a tf.custom_gradient that "
            "clips its gradient, as mxrec's training guide shows.",
            stacklevel=2,
        )
    return _Unfinished(found, len(anchors))


def _counted_once(claim: Claim, found: KerasStep) -> Claim:
    """Keras accumulates tickets by their maximum, in which one that comes twice counts once."""
    if found.scaling.accumulation_steps == 1:
        return claim
    given = next(gradient for gradient, variable in found.pairs if variable is claim.anchor)
    repeats = tf.reduce_any(tf.abs(given * found.accumulated(claim.anchor)) > 0)
    message = (
        f"Table '{claim.table._config.name}' was given the same gradient twice in one "
        "accumulation. Compute it anew, or scale it and apply it once."
    )
    with tf.control_dependencies([tf.debugging.Assert(~repeats, [message])]):
        return dataclasses.replace(claim, ticket=tf.identity(claim.ticket))


def check_strategy(table_name: str) -> None:
    """Replicas would each step the table with their own gradient, from threads of their own."""
    strategy = tf.distribute.get_strategy()
    if tf.distribute.has_strategy() and not isinstance(strategy, tf.distribute.OneDeviceStrategy):
        raise RuntimeError(
            f"Table '{table_name}' cannot run under tf.distribute.{type(strategy).__name__}. Build "
            "and train the model outside the strategy's scope."
        )
