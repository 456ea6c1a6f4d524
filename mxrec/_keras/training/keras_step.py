"""What a Keras optimizer does to a dense weight's gradient before its rule sees it.

It divides by the loss scale, and it averages an accumulation. A table must get exactly the same, so
an optimizer that may do these in a way of its own is refused.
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

# The loss scales around the optimizer that is stepping, innermost first. Keras has no argument
# through which they could reach it.
scalers: contextvars.ContextVar[tuple[Optimizer, ...]] = contextvars.ContextVar(
    "scalers", default=()
)


def has_own(optimizer: Optimizer, method: str, stock: type = Optimizer) -> bool:
    """Whether the optimizer or its class has replaced this method of `stock`."""
    inherited = getattr(type(optimizer), method, None) is getattr(stock, method, None)
    return method in vars(optimizer) or not inherited


@dataclasses.dataclass(frozen=True)
class Scaling:
    """See StepContext in cc/core/training/ledger.h."""

    loss_scale: Any = 1.0
    accumulation_steps: int = 1
    dynamic_scaler: int = 0

    def iteration(self, steps_taken: Any) -> Any:
        """What Keras gives a schedule at the next update: it counts accumulated gradients."""
        return (steps_taken + 1) * self.accumulation_steps - 1


class KerasStep:
    """One call of an optimizer's `apply`. Making one builds the optimizer, as that call would."""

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
        """What a table steps by now. In an accumulation, that is zeros and at last the sum."""
        if self._steps == 1:
            return ticket
        return tf.where(self._updates, self._accumulator(anchor).value + ticket, 0.0)

    def carry_over(self, ticket: tf.Tensor, anchor: Any) -> None:
        """Call it once the table has stepped."""
        if self._steps > 1:
            total = self._accumulator(anchor)
            total.assign(tf.where(self._updates, 0.0, total.value + ticket))

    def dense_norm(self, pairs: Sequence[Pair]) -> tf.Tensor:
        """The global norm that Keras would take of these gradients, if it updated now."""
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
        """Scales what Keras is about to apply, whose own clipping then finds nothing to do."""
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
        """Keras does not count a step that has no gradient left for it."""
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
    """Whether an optimizer inside this one gets its gradients in an `apply` that is not Keras's."""
    return any(
        "apply" in vars(each) or has_own_apply(each)
        for each in keras_internals.optimizers_inside(optimizer)
    )


def has_own_apply(optimizer: Optimizer) -> bool:
    """The same, or whether its class has such an `apply`."""
    return not type(optimizer).apply.__module__.startswith("keras.") or holds_own_apply(optimizer)
