"""Notices another thread that trains a model while it is saved, exported or restored.

A step changes tables, dense weights and counters one after another, under no common lock, and may
stall between them for any time. So values alone cannot show that they are of one step. They are
if no thread was inside a step at the start or at the end, and no whole step came between.
"""

import sys
import threading
import weakref
import zlib
from collections.abc import Iterator
from types import FrameType
from typing import Any

import keras
import tensorflow as tf

from mxrec._base import stack
from mxrec._keras.anchor import dense_variables, tables_of
from mxrec._tf import keras_internals, tf_internals

_STEP_OPS = "MxrecTableStepV2", "MxrecTableApplyReceived"
_UPDATE_OPS = "Assign", "ResourceApply", "ResourceScatter", "ResourceSparseApply"

_ops_of: weakref.WeakKeyDictionary[tf.Graph, set[str]] = weakref.WeakKeyDictionary()


class Watch:
    """Raises FailedPreconditionError, when made or checked, unless the model has stood still."""

    def __init__(self, model: keras.Layer, doing: str) -> None:
        self._model, self._doing = model, doing
        # One of these changes with each step, whichever optimizer takes it.
        optimizer = getattr(model, "optimizer", None)
        counters = [v for v in getattr(optimizer, "variables", ()) if v.name == "iteration"]
        self._variables = counters + dense_variables(model.trainable_variables)
        self._tables = tables_of(model)
        self._seen = self._progress()
        if is_stepping(model):
            raise self.refusal()
        for table in self._tables if doing != "restored" else ():
            table._check_between_steps()

    def check(self) -> None:
        if is_stepping(self._model) or self._progress() != self._seen:
            raise self.refusal()

    def refusal(self, outcome: str = "") -> tf.errors.FailedPreconditionError:
        names = [table._config.name for table in self._tables]
        return tf.errors.FailedPreconditionError(
            None,
            None,
            f"'{self._model.name}', with the tables {names}, changed while it was being "
            f"{self._doing}: another thread is training it. {outcome}Do this between steps, in the "
            "thread that trains, as a Keras callback does.",
        )

    def _progress(self) -> list[Any]:
        return fingerprint(self._tables, self._variables)


def fingerprint(tables: list[Any], variables: list[Any]) -> list[int]:
    """It changes whenever any of them does."""
    return [
        *(int(table._stats().version) for table in tables),
        *(zlib.crc32(variable.numpy().tobytes()) for variable in variables),
    ]


def is_stepping(model: keras.Layer) -> bool:
    """Whether another thread is inside a training step that changes the model."""
    variables = set(map(id, model.variables))
    for frame in _frames_of_other_threads():
        if (graph := tf_internals.running_graph(frame)) is not None:
            if _trains(graph, model):
                return True
        elif frame.f_code.co_name in ("apply", "train_step"):
            owner = frame.f_locals.get("self")
            if isinstance(owner, keras.optimizers.Optimizer):
                trained = keras_internals.variables_trained_by(owner)
            else:
                trained = owner.variables if isinstance(owner, keras.Model) else []
            if not variables.isdisjoint(map(id, trained)):
                return True
    return False


def _frames_of_other_threads() -> Iterator[FrameType]:
    # Keeping this thread's own frame in a local would make a cycle that holds the model.
    others = [
        top for thread, top in sys._current_frames().items() if thread != threading.get_ident()
    ]
    for top in others:
        yield from stack.frames(top)


def _trains(graph: tf.Graph, model: keras.Layer) -> bool:
    """A function that only serves or evaluates the model does not."""
    used = {id(outer) for outer, _ in graph.captures}
    trainable = dense_variables(model.trainable_variables)
    copies = tf.distribute.get_strategy().experimental_local_results
    values = (each for weight in trainable for each in copies(keras_internals.uncast_value(weight)))
    weights = used & {id(value.handle) for value in values}
    tables = used & {id(table.resource_handle) for table in tables_of(model)}
    if not weights and not tables:
        return False
    # A server is asked about the same few functions at every restore.
    if (ops := _ops_of.get(graph)) is None:
        ops = _ops_of[graph] = tf_internals.op_types(graph)
    if tables and not ops.isdisjoint(_STEP_OPS):
        return True
    # TensorFlow takes any op that it does not know, such as that of a bag, for a write.
    updates = any(op.startswith(_UPDATE_OPS) for op in ops)
    return updates and not weights.isdisjoint(tf_internals.written_captures(graph))
