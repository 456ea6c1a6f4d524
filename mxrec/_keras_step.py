"""Recognises a step of a Keras optimizer, and reads what it does to gradients.

Keras divides ordinary gradients by the loss scale and the number of accumulated steps, but hands
an anchor's gradient over as it is, with no word of who is calling. The optimizers are on the call
stack, though. Reading the divisors from them gives a table exactly what dense weights get, however
the loss was put together. An optimizer that may do anything else is refused.
"""

import dataclasses
import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NoReturn

import tensorflow as tf
from keras.optimizers import LossScaleOptimizer, Optimizer

from mxrec import _stack

WAY_OUT = (
    "Step the tables yourself with mxrec.apply_table_gradients(zip(gradients, variables)), and "
    "give the optimizer the pairs that it returns."
)

_HAND_OVER = "_overwrite_variables_directly_with_gradients"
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
    """See StepContext in cc/core/ledger.h."""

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

    owners = ((each, _stack.owner_of(each)) for each in _stack.frames(frame))
    calls = [(each, owner) for each, owner in owners if isinstance(owner, Optimizer)]
    inner, *outers = optimizers = list(dict.fromkeys(owner for _, owner in calls))
    pairs = list(zip(frame.f_locals["grads"], frame.f_locals["vars"], strict=True))
    for optimizer in optimizers:
        if replaced := _replaced_methods(optimizer):
            refuse(optimizer, f"has its own {replaced[0]}")
    tickets = [g for g, variable in pairs if getattr(variable, "overwrite_with_gradient", False)]
    for call, optimizer in calls:
        if _is_custom_apply(call) and not _passes_on(call, tickets, [each for each, _ in calls]):
            refuse(optimizer, "changes the gradients that it is given")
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


def _is_custom_apply(call: FrameType) -> bool:
    name = call.f_code.co_name.removeprefix("tf__")
    applies = name in ("apply", "apply_gradients", _HAND_OVER)
    return applies and _stack.module_of(call) not in _KNOWN_MODULES


def _passes_on(call: FrameType, tickets: list[Any], calls: list[FrameType]) -> bool:
    """Whether the tickets that reached Keras are the very ones that this method was given.

    A ticket only stands for a gradient, so clipping or normalising it is not doing so to the rows'.
    """
    given = tf.nest.flatten([call.f_locals[name] for name in _unchanged_arguments(call.f_code)])
    identities = set(map(id, given))
    # An iterator is used up by now, so it must have reached Keras itself.
    for known in (each for each in calls if _stack.module_of(each) in _KNOWN_MODULES):
        pairs = known.f_locals.get("grads_and_vars")
        if isinstance(pairs, Iterator) and id(pairs) in identities:
            return True
    return all(id(ticket) in identities for ticket in tickets)


@functools.cache
def _unchanged_arguments(code: CodeType) -> set[str]:
    """Those that are sure to hold what the caller passed."""
    starred = bool(code.co_flags & inspect.CO_VARARGS) + bool(
        code.co_flags & inspect.CO_VARKEYWORDS
    )
    names = set(code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount + starred])
    codes = [code]
    for each in codes:
        codes += [inner for inner in each.co_consts if isinstance(inner, CodeType)]
        for instruction in dis.get_instructions(each):
            if instruction.opname == "STORE_SUBSCR":
                return set()
            if instruction.opname.startswith(("STORE_FAST", "STORE_DEREF", "DELETE_")):
                names -= set(tf.nest.flatten(instruction.argval))
    return names
