"""What the gradient tapes around a lookup want of it."""

import itertools
from typing import Any

import tensorflow as tf

from mxrec import _internals, _stack

_TRACING = "tensorflow.python.eager.polymorphic_function"
_TAPE = "tensorflow.python.eager.imperative_grad"
# These build a gradient for one call of a tape. tf.function keeps its own for later ones.
_FOR_ONE_CALL = (
    "mxrec.",
    "tensorflow.python.eager.backprop",
    "tensorflow.python.framework.func_graph",
    "tensorflow.python.ops.cond_v2",
    "tensorflow.python.ops.gradients_util",
    "tensorflow.python.ops.while_v2",
)


def always_record(tensors: list[tf.Tensor]) -> bool:
    """Whether a tape is sure to record an op on one of these tensors, each time that it runs.

    A function that is traced under a tape may be called later without one.
    """
    if not _internals.is_recorded(tensors):
        return False
    if tf.executing_eagerly():
        return True
    traced = itertools.takewhile(
        lambda frame: not _stack.module_of(frame).startswith(_TRACING), _stack.frames()
    )
    values = (value for frame in traced for value in list(frame.f_locals.values()))
    return any(type(value) is tf.GradientTape and value._recording for value in values)


def read(variable: tf.Variable) -> tf.Tensor:
    """The variable's value, which `unwanted` can trace back to it."""
    value = tf.convert_to_tensor(variable)
    value._mxrec_handle = variable.handle
    return value


def unwanted(values: list[tf.Tensor]) -> list[bool]:
    """In a gradient function: for each value, whether the tape is sure to discard its gradient.

    A tape takes the gradient of every variable that it watched, whichever it was asked for.
    """
    sources = _sources()
    if sources is None:
        return [False] * len(values)
    asked = {id(source) for source in sources}
    handles = (getattr(value, "_mxrec_handle", None) for value in values)
    return [handle is not None and id(handle) not in asked for handle in handles]


def _sources() -> Any:
    for frame in _stack.frames():
        if _stack.module_of(frame) == _TAPE:
            return frame.f_locals.get("sources")
        if not _stack.module_of(frame).startswith(_FOR_ONE_CALL):
            break
    return None
