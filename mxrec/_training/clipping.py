"""Clips tables' gradients by a norm: each one's own, or one that they share with dense weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from mxrec._table.table import Table
from mxrec._training.table_step import TableStep


def _limits(tables: Sequence[Table], option: str) -> np.ndarray:
    return np.array([table._config.optimizer.hyperparameters[option] for table in tables])


def shared_limit(tables: Sequence[Table], optimizer: Any = None) -> float | None:
    """The `global_clipnorm` of the tables that have one. All must agree with `optimizer`."""
    limits = {
        f"table '{table._config.name}'": float(limit)
        for table, limit in zip(tables, _limits(tables, "global_clipnorm"), strict=True)
        if limit
    }
    if not limits:
        return None
    if optimizer is not None:
        limit = optimizer.global_clipnorm
        limits["the model's optimizer"] = limit and float(limit)
    if len(set(limits.values())) > 1:
        given = ", ".join(f"{limit} for {owner}" for owner, limit in limits.items())
        raise ValueError(
            f"One global norm has one limit, but global_clipnorm is {given}. Give them all the "
            "same, or clip a table by its own norm, with clipnorm."
        )
    return next(iter(limits.values()))


def factor_for(norm: tf.Tensor, limit: float) -> tf.Tensor:
    """As in Keras, it is NaN for a norm that is not finite."""
    return limit / tf.maximum(norm, limit) + (norm - norm)


class Clipping:
    """Measures the gradients of a step that need it, and then takes the step."""

    def __init__(self, step: TableStep) -> None:
        self._step = step
        self._own = _limits(step.tables, "clipnorm")
        self._sharing = _limits(step.tables, "global_clipnorm") > 0
        measured = (self._own > 0) | self._sharing
        self._squares = step.squared_norms(measured.tolist()) if measured.any() else None

    def shared_norm(self) -> tf.Tensor:
        """Of the tables that have `global_clipnorm`, together."""
        if not self._sharing.any():
            return tf.zeros(())
        squares = tf.where(self._sharing, self._squares, tf.constant(0, tf.float64))
        return tf.cast(tf.sqrt(tf.reduce_sum(squares)), tf.float32)

    def apply(self, shared_factor: Any = None) -> Any:
        """`shared_factor` is what the global norm has come to, if any table shares it."""
        scales: Any = np.ones(len(self._own), np.float32)
        if self._own.any():
            own = self._own / tf.maximum(tf.sqrt(self._squares), self._own)
            scales = tf.where(self._own > 0, tf.cast(own, tf.float32), scales)
        if shared_factor is not None:
            scales = tf.where(self._sharing, tf.cast(shared_factor, tf.float32), scales)
        return self._step.apply(scales)
