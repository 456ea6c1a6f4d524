"""Steps tables when a Keras optimizer hands over their anchors' gradients."""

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
from mxrec._config.optimizer_spec import CLIPPING
from mxrec._table.table import Table
from mxrec._training import averaging, keras_check, keras_step, replicas
from mxrec._training.clipping import Clipping, factor_for, shared_limit
from mxrec._training.keras_step import KerasStep
from mxrec._training.table_step import Claim, TableStep


@dataclasses.dataclass
class _Unfinished:
    step: KerasStep
    anchors: int
    claims: list[Claim] = dataclasses.field(default_factory=list)


_thread = threading.local()
_warned: "weakref.WeakSet[keras.optimizers.Optimizer]" = weakref.WeakSet()


def hand_over(frame: FrameType, claim: Claim) -> None:
    """Keras hands over the anchors' tickets in turn. With the last, all the tables step."""
    unfinished, _thread.unfinished = getattr(_thread, "unfinished", None), None
    if unfinished is None or unfinished.step.frame is not frame:
        unfinished = _begin(frame, claim)
    unfinished.claims.append(_counted_once(claim, unfinished.step))
    if len(unfinished.claims) < unfinished.anchors:
        _thread.unfinished = unfinished
    else:
        _step(unfinished.claims, unfinished.step)


def _step(claims: Sequence[Claim], found: KerasStep) -> None:
    tables, name = [claim.table for claim in claims], claims[0].table._config.name
    if (limit := shared_limit(tables, found.optimizers[0])) is not None:
        found.require_stock_clipping(name)
        replicas.refuse_global_norm(name)
    applying = averaging.current_call.get()

    def step(claims: Sequence[Claim]) -> None:
        messages = applying and applying.messages_for(claims)
        clipping = Clipping(TableStep(claims, found.scaling, found.optimizers, messages=messages))

        def apply(factor: Any = None) -> None:
            op = clipping.apply(factor)
            if applying:
                applying.go_on_after(op)

        if limit is None:
            apply()
        elif found.has_dense_gradients():
            found.join_global_norm(clipping.shared_norm(), apply)
        else:
            apply(factor_for(clipping.shared_norm(), limit))

    replicas.step_once(claims, step)


def _begin(frame: FrameType, first: Claim) -> _Unfinished:
    keras_check.require_known_habits(first.table._config.name)
    found = keras_step.recognise(frame, first.table._config.name)
    anchors = [variable for _, variable in found.pairs if type(variable) is type(first.anchor)]
    # A loss scale decides whether to step at all, which the ranks must agree on too.
    if current_world() and (len(anchors) < len(found.pairs) or len(found.optimizers) > 1):
        averaging.require_averaging(found.optimizers[-1])
    if found.scaling.accumulation_steps > 1:
        replicas.refuse(first.table._config.name, "gradient_accumulation_steps", "Leave it out.")
    _warn_of_unclipped([anchor._table for anchor in anchors], found)
    return _Unfinished(found, len(anchors))


def _warn_of_unclipped(tables: list[Table], found: KerasStep) -> None:
    inner, clipping = found.optimizers[0], found.clipping()
    if not clipping or inner in _warned:
        return
    configs = [table._config for table in tables]
    names = [
        f"'{c.name}'" for c in configs if not any(map(c.optimizer.hyperparameters.get, CLIPPING))
    ]
    if names:
        _warned.add(inner)
        warnings.warn(
            f"{clipping} on the model's optimizer clips dense weights only, and not the rows of "
            f"{', '.join(names)}. To clip those, set clipvalue, clipnorm or global_clipnorm on "
            "each table's optimizer.",
            stacklevel=2,
        )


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
