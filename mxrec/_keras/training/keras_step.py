"""Treats a table's gradient as a Keras optimizer treats a dense one before the update rule.

Keras divides the gradient by the loss scale, and averages accumulated gradients. A table must get
exactly the same, so an optimizer that overrides either of these is refused.
"""

import contextvars
import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.optimizers import LossScaleOptimizer, Optimizer

from mxrec._tf import keras_internals

WAY_OUT = (
    "Step the tables yourself with mxrec.apply_table_gradients(zip(gradients, variables)), and "
    "give the optimizer the pairs that it returns, if any."
)

Pair = tuple[Any, Any]  # a gradient and its variable

# The methods that scale and accumulate, which must be Keras's own.
_STOCK_METHODS = {
    Optimizer: ("scale_loss", "_backend_apply_gradients"),
    LossScaleOptimizer: ("scale_loss", "_stateful_handle_finite_grads", "_unscale_grads"),
}

# The LossScaleOptimizers around the optimizer that is stepping, innermost first. Keras passes the
# inner optimizer no argument that names them.
scalers: contextvars.ContextVar[tuple[Optimizer, ...]] = contextvars.ContextVar(
    "scalers", default=()
)


def has_own(optimizer: Optimizer, method: str, stock: type = Optimizer) -> bool:
    """Returns whether the optimizer or its class has replaced this method of `stock`."""
    inherited = getattr(type(optimizer), method, None) is getattr(stock, method, None)
    return method in vars(optimizer) or not inherited


@dataclasses.dataclass(frozen=True)
class Scaling:
    """How a step's gradients were scaled and accumulated.

    See StepContext in cc/core/training/ledger.h.
    """

    loss_scale: Any = 1.0
    accumulation_steps: int = 1
    dynamic_scaler: int = 0

    def iteration(self, steps_taken: Any) -> Any:
        """Returns the step that Keras gives a schedule next. Keras counts accumulated steps too."""
        return (steps_taken + 1) * self.accumulation_steps - 1


class KerasStep:
    """One call of an optimizer's `apply`. The constructor builds the optimizer, as `apply` does."""

    def __init__(self, optimizer: Optimizer, variables: list[Any], table_name: str) -> None:
        self._optimizer, outer = optimizer, scalers.get()
        self.optimizers = [optimizer, *outer]  # innermost first
        for each in self.optimizers:
            _require_stock_scaling(each, table_name)
        if optimizer.use_ema:
            raise ValueError(
                f"Table '{table_name}' keeps no moving average, so the model's optimizer cannot "
                "have use_ema=True. Leave it out."
            )
        if not optimizer.built:
            with keras.name_scope(optimizer.name, caller=optimizer):
                optimizer.build(variables)
            optimizer.built = True
        optimizer._check_variables_are_known(variables)

        self._steps = steps = optimizer.gradient_accumulation_steps or 1
        self._updates = steps == 1 or (optimizer._iterations.value + 1) % steps == 0
        loss_scale = tf.cast(optimizer.loss_scale_factor or 1.0, tf.float32)
        for scaler in outer:
            loss_scale = tf.cast(scaler.scale_loss(loss_scale), tf.float32)
        self.scaling = Scaling(loss_scale, steps, id(outer[-1]) if outer and steps > 1 else 0)

    def due(self, ticket: tf.Tensor, anchor: Any) -> tf.Tensor:
        """Returns the ticket that the table steps by now.

        During a gradient accumulation it is zeros, and at the last step the sum of the tickets.
        """
        if self._steps == 1:
            return ticket
        return tf.where(self._updates, self._accumulator(anchor).value + ticket, 0.0)

    def carry_over(self, ticket: tf.Tensor, anchor: Any) -> None:
        """Adds the ticket to the accumulator, or clears that. Call it after the table's step."""
        if self._steps > 1:
            total = self._accumulator(anchor)
            total.assign(tf.where(self._updates, 0.0, total.value + ticket))

    def dense_norm(self, pairs: Sequence[Pair]) -> tf.Tensor:
        """Returns the global norm that Keras would take of these gradients, if it updated now."""
        squares = [tf.zeros(())]
        for gradient, variable in filter(_is_clipped, pairs):
            if (scale := self._optimizer.loss_scale_factor) is not None:
                gradient = tf.scalar_mul(1 / scale, gradient)
            if self._steps > 1:
                total = self._accumulator(variable).value + tf.convert_to_tensor(gradient)
                gradient = total / self._steps
            squares.append(tf.cast(keras.ops.sum(keras.ops.square(gradient)), tf.float32))
        return tf.sqrt(tf.add_n(squares))

    def clip_dense(self, pairs: Sequence[Pair], factor: tf.Tensor) -> list[Pair]:
        """Scales the dense gradients and accumulators, so that Keras has nothing left to clip."""
        factor = tf.where(self._updates, factor, 1.0)
        clipped = []
        for gradient, variable in pairs:
            if _is_clipped((gradient, variable)):
                gradient = tf.scalar_mul(tf.cast(factor, gradient.dtype), gradient)
                if self._steps > 1:
                    total = self._accumulator(variable)
                    total.assign(tf.cast(factor, total.dtype) * total.value)
            clipped.append((gradient, variable))
        return clipped

    def count(self) -> None:
        """Advances `iterations`, which Keras does not do if only tables have gradients."""
        self._optimizer._iterations.assign_add(1)

    def _accumulator(self, variable: Any) -> Any:
        return self._optimizer._accumulated_gradients[self._optimizer._get_variable_index(variable)]


def _is_clipped(pair: Pair) -> bool:
    return pair[0] is not None and not getattr(pair[1], "overwrite_with_gradient", False)


def _require_stock_scaling(optimizer: Optimizer, table_name: str) -> None:
    stock = LossScaleOptimizer if isinstance(optimizer, LossScaleOptimizer) else Optimizer
    for method in _STOCK_METHODS[stock]:
        if has_own(optimizer, method, stock):
            raise ValueError(
                f"Table '{table_name}' cannot follow the optimizer {type(optimizer).__name__}, "
                f"which has its own {method}. {WAY_OUT}"
            )


def holds_own_apply(optimizer: Optimizer) -> bool:
    """Returns whether any optimizer inside this one has a custom `apply`."""
    return any(
        "apply" in vars(each) or has_own_apply(each)
        for each in keras_internals.optimizers_inside(optimizer)
    )


def has_own_apply(optimizer: Optimizer) -> bool:
    """Returns whether this optimizer's class, or any optimizer inside it, has a custom `apply`."""
    return not type(optimizer).apply.__module__.startswith("keras.") or holds_own_apply(optimizer)
