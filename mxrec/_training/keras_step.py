"""Recognises a step of a Keras optimizer, and reads what it does to gradients.

Keras divides ordinary gradients by the loss scale and the number of accumulated steps, but hands
an anchor's gradient over as it is, with no word of who is calling. The optimizers are on the call
stack, though. Reading the divisors from them gives a table exactly what dense weights get, however
the loss was put together. An optimizer that may do anything else is refused.
"""

import dataclasses
import dis
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

import tensorflow as tf
from keras.optimizers import LossScaleOptimizer, Optimizer

from mxrec._base import stack
from mxrec._config.optimizer_spec import CLIPPING
from mxrec._tf import tapes

WAY_OUT = (
    "Step the tables yourself with mxrec.apply_table_gradients(zip(gradients, variables)), and "
    "give the optimizer the pairs that it returns, if any."
)

_HAND_OVER = "_overwrite_variables_directly_with_gradients"
_CLIP = "_clip_gradients"
_KNOWN_MODULES = {
    f"keras.src.optimizers.{name}"
    for name in ("base_optimizer", "loss_scale_optimizer", "multi_optimizer")
}
# The methods that scale and accumulate, which must be Keras's own.
_STOCK_METHODS = {
    Optimizer: ("scale_loss", "_backend_apply_gradients"),
    LossScaleOptimizer: ("scale_loss", "_stateful_handle_finite_grads", "_unscale_grads"),
}


@dataclasses.dataclass(frozen=True)
class Scaling:
    """See StepContext in cc/core/training/ledger.h."""

    loss_scale: Any = 1.0
    accumulation_steps: int = 1
    dynamic_scaler: int = 0

    def iteration(self, steps_taken: Any) -> Any:
        """What Keras gives a schedule at the next update: it counts accumulated gradients."""
        return (steps_taken + 1) * self.accumulation_steps - 1


@dataclasses.dataclass(frozen=True)
class KerasStep:
    """One call of an optimizer's `apply`."""

    frame: FrameType
    optimizers: list[Optimizer]  # innermost first
    pairs: list[tuple[Any, Any]]  # each gradient with its variable
    scaling: Scaling

    def clipping(self) -> str | None:
        """What clips the dense gradients, if anything does."""
        inner = self.optimizers[0]
        for option in CLIPPING:
            if getattr(inner, option):
                return f"{option}={getattr(inner, option)}"
        return _CLIP if self._has_own_clipping() else None

    def _has_own_clipping(self) -> bool:
        inner = self.optimizers[0]
        shadow = vars(inner).get(_CLIP)
        shadowed = shadow is not None and getattr(shadow, "__module__", None) != __name__
        return shadowed or getattr(type(inner), _CLIP) is not getattr(Optimizer, _CLIP)

    def require_stock_clipping(self, table_name: str) -> None:
        if self._has_own_clipping():
            name = type(self.optimizers[0]).__name__
            raise ValueError(
                f"Table '{table_name}' cannot share a global norm with the optimizer {name}, which "
                f"has its own {_CLIP}. Clip the table by its own norm, with clipnorm."
            )

    def has_dense_gradients(self) -> bool:
        return not all(getattr(v, "overwrite_with_gradient", False) for _, v in self.pairs)

    def join_global_norm(self, norm: tf.Tensor, then: Callable[[tf.Tensor], None]) -> None:
        """Keras is about to clip the dense gradients. This has it clip `norm` as one of them.

        `then` gets the factor that it applied. In an accumulation, only the last step clips.
        """
        inner = self.optimizers[0]
        if tf.executing_eagerly() and (inner._iterations + 1) % self.scaling.accumulation_steps:
            return
        # Not the caller, which may be a wrapper of AutoGraph's that ends with the hand-over.
        applying = next(f for f in stack.frames(self.frame) if f is not self.frame and _applies(f))

        def clip(gradients: list[Any]) -> list[Any]:
            del vars(inner)[_CLIP]
            if all(frame is not applying for frame in stack.frames()):
                # That call failed, and this is a later one.
                return inner._clip_gradients(gradients)
            before = tf.cast(norm, gradients[0].dtype)
            *clipped, after = inner._clip_gradients([*gradients, before])
            then(tf.where(before == 0, tf.ones_like(before), after / before))
            return clipped

        vars(inner)[_CLIP] = clip

    def accumulated(self, variable: Any) -> Any:
        """What earlier steps of this accumulation have left for a variable."""
        inner = self.optimizers[0]
        return inner._accumulated_gradients[inner._get_variable_index(variable)].value


def hands_over_gradients(frame: FrameType) -> bool:
    """Whether this is where Keras gives an `overwrite_with_gradient` variable its gradient."""
    return frame.f_code is getattr(getattr(Optimizer, _HAND_OVER, None), "__code__", None)


def recognise(frame: FrameType, table_name: str) -> KerasStep:
    """The step of a frame that `hands_over_gradients`. Raises unless its scaling is known."""

    def refuse(optimizer: Optimizer, cause: str) -> NoReturn:
        raise ValueError(
            f"Table '{table_name}' cannot follow the optimizer {type(optimizer).__name__}, which "
            f"{cause}. {WAY_OUT}"
        )

    owners = ((each, stack.owner_of(each)) for each in stack.frames(frame) if _applies(each))
    calls = [(each, owner) for each, owner in owners if isinstance(owner, Optimizer)]
    inner, *outers = optimizers = list(dict.fromkeys(owner for _, owner in calls))
    pairs = list(zip(frame.f_locals["grads"], frame.f_locals["vars"], strict=True))
    for optimizer in optimizers:
        if replaced := _replaced_methods(optimizer):
            refuse(optimizer, f"has its own {replaced[0]}")
    tickets = [g for g, variable in pairs if getattr(variable, "overwrite_with_gradient", False)]
    custom = [(call, own) for call, own in calls if stack.module_of(call) not in _KNOWN_MODULES]
    if custom and not all(_is_untouched(each, [call for call, _ in custom]) for each in tickets):
        refuse(custom[0][1], "may have changed the gradients that it was given")
    if inner.use_ema:
        raise ValueError(
            f"Table '{table_name}' keeps no moving average, so the model's optimizer cannot have "
            "use_ema=True. Leave it out."
        )

    steps = inner.gradient_accumulation_steps or 1
    loss_scale = tf.cast(inner.loss_scale_factor or 1.0, tf.float32)
    dynamic_scaler = 0
    for outer in outers:
        if isinstance(outer, LossScaleOptimizer):
            loss_scale = tf.cast(outer.scale_loss(loss_scale), tf.float32)
            dynamic_scaler = id(outer) if steps > 1 else 0
        elif outer.loss_scale_factor not in (None, inner.loss_scale_factor):
            refuse(outer, "has another loss_scale_factor than the optimizer that it wraps")
    return KerasStep(frame, optimizers, pairs, Scaling(loss_scale, steps, dynamic_scaler))


def _replaced_methods(optimizer: Optimizer) -> list[str]:
    stock = LossScaleOptimizer if isinstance(optimizer, LossScaleOptimizer) else Optimizer
    return [
        name
        for name in _STOCK_METHODS[stock]
        if name in vars(optimizer)
        or getattr(type(optimizer), name, None) is not getattr(stock, name, None)
    ]


def _applies(frame: FrameType) -> bool:
    name = frame.f_code.co_name.removeprefix("tf__")
    # On replicas, a loss scale calls the last of these from another thread than its `apply`.
    return name in ("apply", "apply_gradients", _HAND_OVER, "_stateful_handle_finite_grads")


def _is_untouched(ticket: Any, calls: list[FrameType]) -> bool:
    """Whether a ticket that reached Keras is older than these calls, innermost first.

    A ticket only stands for a gradient, so clipping or normalising it is not doing so to the rows'.
    One that is no lookup's own, but a sum, must be found among what a caller holds.
    """
    if tapes.is_marked(ticket):
        return True
    stores = (call for call in calls if dis.opmap["STORE_SUBSCR"] in call.f_code.co_code[::2])
    changeable = {id(v) for call in stores for v in call.f_locals.values() if isinstance(v, list)}

    def holds(value: Any, depth: int = 3) -> bool:
        if isinstance(value, list | tuple) and depth and id(value) not in changeable:
            return any(holds(part, depth - 1) for part in value)
        return value is ticket

    callers = stack.frames(calls[-1].f_back) if calls[-1].f_back else ()
    return any(holds(value) for frame in callers for value in list(frame.f_locals.values()))
