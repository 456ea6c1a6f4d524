"""Finds out what the model's optimizer does to gradients before it uses them.

Keras divides ordinary gradients by the loss scale and the number of accumulated steps, but hands
an anchor's gradient over as it is, with no word of who is calling. The optimizers are on the call
stack, though, in their `apply` methods. Reading the divisors from them gives a table exactly what
dense weights get, however the loss was put together.
"""

import dataclasses
import inspect
import threading
from types import FrameType
from typing import Any

import keras
import tensorflow as tf

from mxrec import _internals
from mxrec._library import ops
from mxrec._table import Table
from mxrec.distributed import _averaging, _exchanges, _world


@dataclasses.dataclass
class Step:
    """One call of an optimizer's `apply`. See StepContext in cc/core/ledger.h."""

    frame: FrameType
    optimizers: list[keras.optimizers.Optimizer]  # innermost first
    variables: list[Any]  # those that have a gradient
    loss_scale: Any
    accumulation_steps: int
    dynamic_scaler: int
    tickets: list[tuple[Table, tf.Tensor]] = dataclasses.field(default_factory=list)

    def add(self, anchor: Any, table: Table, ticket: tf.Tensor) -> None:
        """Keras hands over the anchors' tickets in turn. With the last, one op steps all tables."""
        anchors = [variable for variable in self.variables if type(variable) is type(anchor)]
        self.tickets.append((table, ticket))
        if len(self.tickets) < len(anchors) and any(anchor is other for other in anchors):
            _unfinished.step = self
            return
        _unfinished.step = None
        tables = [table for table, _ in self.tickets]
        rates = [tf.cast(self._learning_rate(table), tf.float32) for table in tables]
        arguments = {
            "tables": [table.resource_handle for table in tables],
            "tickets": [ticket for _, ticket in self.tickets],
            "loss_scale": self.loss_scale,
            "accumulation_steps": self.accumulation_steps,
            "dynamic_scaler": self.dynamic_scaler,
        }
        if _world.current() is None:
            ops.mxrec_table_step(learning_rates=rates, **arguments)
            return
        # A loss scale decides whether to step at all, which the ranks must agree on too.
        if len(anchors) < len(self.variables) or len(self.optimizers) > 1:
            _averaging.require_averaging(self.optimizers[-1])
        _exchanges.step(tables, rates, arguments)

    def _learning_rate(self, table: Table) -> Any:
        rate = _internals.learning_rate_source(table.optimizer)
        is_schedule = isinstance(rate, keras.optimizers.schedules.LearningRateSchedule)
        if is_schedule and self.optimizers[0] is not table.optimizer:
            # Nothing advances that optimizer's own count, and other tables may share it.
            return rate(table._stats().steps)
        return table.optimizer.learning_rate


_unfinished = threading.local()


def _applying_frames() -> dict[keras.optimizers.Optimizer, FrameType]:
    """Innermost first."""
    found: dict[keras.optimizers.Optimizer, FrameType] = {}
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "apply":
            owner = frame.f_locals.get("self")
            if isinstance(owner, keras.optimizers.Optimizer):
                found.setdefault(owner, frame)
    return found


def current_step(table_name: str) -> Step | None:
    """The optimizer step that the caller is part of, if any."""
    frames = _applying_frames()
    if not frames:
        return None
    inner, *outers = frames
    step = getattr(_unfinished, "step", None)
    if step is not None and step.frame is frames[inner]:
        return step
    check_strategy(table_name)
    if inner.use_ema:
        raise ValueError(
            f"Table '{table_name}' keeps no moving average, so the model's optimizer cannot have "
            "use_ema=True. Leave it out."
        )
    accumulation_steps = inner.gradient_accumulation_steps or 1
    loss_scale = tf.cast(inner.loss_scale_factor or 1.0, tf.float32)
    dynamic_scaler = 0
    for outer in outers:
        if isinstance(outer, keras.optimizers.LossScaleOptimizer):
            loss_scale = tf.cast(outer.scale_loss(loss_scale), tf.float32)
            dynamic_scaler = id(outer) if accumulation_steps > 1 else 0
    variables = list(frames[inner].f_locals.get("trainable_variables") or ())
    return Step(
        frames[inner], list(frames), variables, loss_scale, accumulation_steps, dynamic_scaler
    )


def check_strategy(table_name: str) -> None:
    """Replicas would each step the table with their own gradient, from threads of their own."""
    strategy = tf.distribute.get_strategy()
    if tf.distribute.has_strategy() and not isinstance(strategy, tf.distribute.OneDeviceStrategy):
        raise RuntimeError(
            f"Table '{table_name}' cannot run under tf.distribute.{type(strategy).__name__}. Build "
            "and train the model outside the strategy's scope."
        )
