"""Clips tables' gradients: by value, by each one's norm, or by one shared with dense weights."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from mxrec._config.optimizer_spec import CLIPPING
from mxrec._keras.training.keras_step import has_own
from mxrec._keras.training.table_step import TableStep
from mxrec._table.core import TableCore


@dataclasses.dataclass(frozen=True)
class Limits:
    """The clipping limits of each table in a step. A limit of 0 means no clipping."""

    values: list[float]
    norms: list[float]
    shares: list[bool]  # whether the table is part of the global norm
    shared: float  # the limit of that norm

    @classmethod
    def of(cls, tables: Sequence[TableCore], optimizer: Any = None) -> "Limits":
        """Uses each table's own clipping if it has any, and otherwise that of `optimizer`."""
        of_model = {option: _limit(optimizer, option) for option in CLIPPING}
        each, shared = [], {}
        for table in tables:
            config = table.config
            own = {option: config.optimizer.hyperparameters[option] for option in CLIPPING}
            each.append(own if any(own.values()) else of_model)
            if limit := each[-1]["global_clipnorm"]:
                shared[f"table '{config.name}'"] = limit
            if optimizer is not None and (limit or each[-1] is of_model):
                _require_stock_clipping(optimizer, config.name)
        if shared and optimizer is not None:
            shared["the model's optimizer"] = of_model["global_clipnorm"]
        if len(set(shared.values())) > 1:
            given = ", ".join(f"{limit or None} for {owner}" for owner, limit in shared.items())
            raise ValueError(
                f"One global norm has one limit, but global_clipnorm is {given}. Give them all the "
                "same, or clip a table by its own norm, with clipnorm."
            )
        return cls(
            [limits["clipvalue"] for limits in each],
            [limits["clipnorm"] for limits in each],
            [limits["global_clipnorm"] > 0 for limits in each],
            max(shared.values(), default=0),
        )

    def unshared(self) -> "Limits":
        return dataclasses.replace(self, shares=[False] * len(self.shares), shared=0)

    def factor_for(self, parts: Sequence[Any]) -> tf.Tensor:
        """Returns the factor that clips these tensors' global norm, or NaN if it is not finite."""
        norm = tf.linalg.global_norm(parts)
        return self.shared / tf.maximum(norm, self.shared) + (norm - norm)


def _limit(optimizer: Any, option: str) -> float:
    limit = getattr(optimizer, option, None)
    with tf.init_scope():
        return 0.0 if limit is None else max(float(limit), 0.0)


def _require_stock_clipping(optimizer: Any, table_name: str) -> None:
    if has_own(optimizer, "_clip_gradients"):
        raise ValueError(
            f"Table '{table_name}' cannot be clipped by the optimizer {type(optimizer).__name__}, "
            "which has its own _clip_gradients. Give the layer an `optimizer` with a clipnorm or a "
            "clipvalue, or scale the gradients before you apply them."
        )


class Clipping:
    """Computes the gradient norms that the limits need, and then takes the clipped step."""

    def __init__(self, step: TableStep, limits: Limits) -> None:
        self._step, self._limits = step, limits
        self._own, self._sharing = np.array(limits.norms), np.array(limits.shares)
        measured = (self._own > 0) | self._sharing
        self._squares = step.squared_norms(measured.tolist()) if measured.any() else None

    def shared_norm(self) -> tf.Tensor:
        """Returns the joint gradient norm of the tables that are part of the global norm."""
        if not self._sharing.any():
            return tf.zeros(())
        squares = tf.where(self._sharing, self._squares, tf.constant(0, tf.float64))
        return tf.cast(tf.sqrt(tf.reduce_sum(squares)), tf.float32)

    def apply(self, shared_factor: Any = None) -> Any:
        """Takes the step. `shared_factor` scales the tables that are part of the global norm."""
        scales: Any = np.ones(len(self._own), np.float32)
        if self._own.any():
            own = self._own / tf.maximum(tf.sqrt(self._squares), self._own)
            scales = tf.where(self._own > 0, tf.cast(own, tf.float32), scales)
        if shared_factor is not None:
            scales = tf.where(self._sharing, tf.cast(shared_factor, tf.float32), scales)
        return self._step.apply(scales, self._limits.values)
