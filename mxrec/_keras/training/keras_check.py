"""Checks the assumptions of keras_step.py with trial steps, on an untested version of Keras."""

import functools
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mxrec._keras.training import keras_step

TESTED_VERSIONS = ("3.15", "3.16")

_GRADIENTS = (1.0, -3.0, 5.0, 2.0)
_LIMIT = 0.5


def require_known_habits(table_name: str) -> None:
    if ".".join(keras.__version__.split(".")[:2]) in TESTED_VERSIONS:
        return
    if fault := _fault():
        raise RuntimeError(
            f"Table '{table_name}' cannot follow the optimizers of Keras {keras.__version__}: "
            f"{fault}. Install Keras {TESTED_VERSIONS[-1]}, or a later mxrec. Or else: "
            + keras_step.WAY_OUT
        )


@functools.cache
def _fault() -> str | None:
    # A new thread executes eagerly, and is outside any LossScaleOptimizer's step.
    with ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(_try_each).result()
        except Exception as error:
            return f"a trial step raised {error!r}"


def _rate(iteration: Any) -> Any:
    return 1 / (1 + tf.cast(iteration, tf.float32))


class _Schedule(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step: Any) -> Any:
        return _rate(step)


def _try_each() -> str | None:
    def scaled(inner: keras.optimizers.Optimizer) -> keras.optimizers.Optimizer:
        return keras.optimizers.LossScaleOptimizer(inner, 8.0, dynamic_growth_steps=1)

    trials = {
        "a plain step": _Trial(),
        "loss_scale_factor": _Trial(loss_scale_factor=4.0),
        "gradient accumulation": _Trial(gradient_accumulation_steps=2),
        "a LossScaleOptimizer": scaled(_Trial(gradient_accumulation_steps=2)),
        "global_clipnorm": scaled(_Trial(gradient_accumulation_steps=2, global_clipnorm=_LIMIT)),
    }
    for name, optimizer in trials.items():
        dense, row = keras.Variable("zeros", ()), _Row()
        for gradient, ticket in zip(_GRADIENTS, tf.eye(len(_GRADIENTS)), strict=True):
            row.pending.append(float(optimizer.scale_loss(tf.constant(gradient))))
            optimizer.apply([tf.constant(row.pending[-1]), ticket], [dense, row])
            if not math.isclose(row.trained, float(dense), rel_tol=1e-5):
                return f"under {name} a row would not move as a dense weight does"
    return None


class _Row(keras.Variable):
    """Stands in for an anchor and its table, which holds one number, in plain Python."""

    def __init__(self) -> None:
        super().__init__("zeros", (len(_GRADIENTS),), "float32")
        self.overwrite_with_gradient = True
        self.pending: list[float] = []
        self.unscaled = np.zeros(len(_GRADIENTS))
        self.trained, self.steps = 0.0, 0


class _Trial(keras.optimizers.SGD):
    """Steps a dense weight and a `_Row`, in the way in which `stepping.step` steps a table."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(_Schedule(), **arguments)

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        (gradient, ticket), (dense, row) = grads, trainable_variables
        call = keras_step.KerasStep(self, [dense, row], "trial")
        scaling = call.scaling
        row.unscaled[len(row.pending) - 1] = row.pending[-1] / float(scaling.loss_scale)
        due = call.due(ticket, row)
        of_row = np.dot(due, row.unscaled) / scaling.accumulation_steps
        factor = 1.0
        if self.global_clipnorm:
            norm = math.hypot(of_row, call.dense_norm([(gradient, dense)]))
            factor = _LIMIT / max(norm, _LIMIT)
            [(gradient, _)] = call.clip_dense([(gradient, dense)], tf.constant(factor))
        if np.any(due):
            row.trained -= float(_rate(scaling.iteration(row.steps))) * factor * of_row
            row.steps += 1
        call.carry_over(ticket, row)
        super().apply([gradient], [dense])
