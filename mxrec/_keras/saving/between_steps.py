"""Notices another thread that trains a model while it is saved, exported or restored.

A step changes tables, dense weights and counters one after another, under no common lock, and may
stall between them for any time. So their values alone cannot show that they all belong to one step.
They do if no thread was inside a step at the start or at the end, and no whole step ran in between.
"""

import zlib
from typing import Any

import keras
import tensorflow as tf

from mxrec._keras.anchor import dense_variables, tables_of
from mxrec._keras.training.step_guard import is_stepping


class Watch:
    """Raises FailedPreconditionError, when created or checked, if the model is being trained."""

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
            table.check_between_steps()

    def check(self) -> None:
        if is_stepping(self._model) or self._progress() != self._seen:
            raise self.refusal()

    def refusal(self, outcome: str = "") -> tf.errors.FailedPreconditionError:
        names = [table.name for table in self._tables]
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
    """Returns numbers that change whenever any of the tables or variables does."""
    return [
        *(int(table.stats().version) for table in tables),
        *(zlib.crc32(variable.numpy().tobytes()) for variable in variables),
    ]
