"""Finds out what the model's optimizer does to gradients before it uses them.

Keras divides ordinary gradients by the loss scale and the number of accumulated steps, but hands
an anchor's gradient over as it is, with no word of who is calling. The optimizers are on the call
stack, though, in their `apply` methods. Reading the divisors from them gives a table exactly what
dense weights get, however the loss was put together.
"""

import dataclasses
import inspect
from typing import Any

import keras
import tensorflow as tf


@dataclasses.dataclass(frozen=True)
class Step:
    """See StepContext in cc/core/ledger.h."""

    optimizer: keras.optimizers.Optimizer
    loss_scale: Any
    accumulation_steps: int
    dynamic_scaler: int


def _applying_optimizers() -> list[keras.optimizers.Optimizer]:
    """Innermost first."""
    found: list[keras.optimizers.Optimizer] = []
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "apply":
            owner = frame.f_locals.get("self")
            if isinstance(owner, keras.optimizers.Optimizer) and owner not in found:
                found.append(owner)
    return found


def current_step(table_name: str) -> Step | None:
    """The optimizer step that the caller is part of, if any."""
    optimizers = _applying_optimizers()
    if not optimizers:
        return None
    check_strategy(table_name)
    inner = optimizers[0]
    if inner.use_ema:
        raise ValueError(
            f"Table '{table_name}' keeps no moving average, so the model's optimizer cannot have "
            "use_ema=True. Leave it out."
        )
    accumulation_steps = inner.gradient_accumulation_steps or 1
    loss_scale = inner.loss_scale_factor or 1.0
    dynamic_scaler = 0
    for outer in optimizers[1:]:
        if isinstance(outer, keras.optimizers.LossScaleOptimizer):
            loss_scale = outer.scale_loss(tf.cast(loss_scale, tf.float32))
            dynamic_scaler = id(outer) if accumulation_steps > 1 else 0
    return Step(inner, tf.cast(loss_scale, tf.float32), accumulation_steps, dynamic_scaler)


def check_strategy(table_name: str) -> None:
    """Replicas would each step the table with their own gradient, from threads of their own."""
    strategy = tf.distribute.get_strategy()
    if tf.distribute.has_strategy() and not isinstance(strategy, tf.distribute.OneDeviceStrategy):
        raise RuntimeError(
            f"Table '{table_name}' cannot run under tf.distribute.{type(strategy).__name__}. Build "
            "and train the model outside the strategy's scope."
        )
