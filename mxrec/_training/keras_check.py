"""Tries what `keras_step` assumes on a Keras that the tests have not seen."""

import functools
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mxrec._base import stack
from mxrec._training import keras_step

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
    # A new thread is eager, and has no optimizer on its stack.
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
    def sgd(**arguments: Any) -> keras.optimizers.Optimizer:
        return keras.optimizers.SGD(_Schedule(), **arguments)

    def scaled(inner: keras.optimizers.Optimizer) -> keras.optimizers.Optimizer:
        return keras.optimizers.LossScaleOptimizer(inner, 8.0, dynamic_growth_steps=1)

    trials = {
        "a plain step": sgd(),
        "loss_scale_factor": sgd(loss_scale_factor=4.0),
        "gradient accumulation": sgd(gradient_accumulation_steps=2),
        "a LossScaleOptimizer": scaled(sgd(gradient_accumulation_steps=2)),
        "global_clipnorm": scaled(sgd(gradient_accumulation_steps=2, global_clipnorm=_LIMIT)),
    }
    for name, optimizer in trials.items():
        dense, row = keras.Variable("zeros", ()), _Row()
        for gradient, ticket in zip(_GRADIENTS, tf.eye(len(_GRADIENTS)), strict=True):
            row.parked.append(float(optimizer.scale_loss(tf.constant(gradient))))
            optimizer.apply([tf.constant(row.parked[-1]), ticket], [dense, row])
            if not math.isclose(row.trained, float(dense), rel_tol=1e-5):
                return f"under {name} a row would not move as a dense weight does"
    return None


class _Row(keras.Variable):
    """An anchor, and a table of one number under SGD, in plain Python."""

    def __init__(self) -> None:
        super().__init__("zeros", (len(_GRADIENTS),), "float32")
        self.overwrite_with_gradient = True
        self.parked: list[float] = []
        self.trained, self._steps = 0.0, 0
        self._unscaled = np.zeros(len(_GRADIENTS))

    def assign(self, value: Any) -> None:
        if not keras_step.hands_over_gradients(stack.caller()):
            return
        found = keras_step.recognise(stack.caller(), "trial")
        scaling = found.scaling
        self._unscaled[len(self.parked) - 1] = self.parked[-1] / float(scaling.loss_scale)
        if not np.any(value):
            return
        gradient = np.dot(value, self._unscaled) / scaling.accumulation_steps

        def step(factor: Any) -> None:
            self.trained -= float(_rate(scaling.iteration(self._steps)) * factor) * gradient
            self._steps += 1

        if found.optimizers[0].global_clipnorm:
            found.join_global_norm(tf.constant(abs(gradient), tf.float32), step)
        else:
            step(1.0)
