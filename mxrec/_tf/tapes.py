"""What the gradient tapes around a lookup want of it."""

import contextlib
import contextvars
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from mxrec._base import stack
from mxrec._tf import tf_internals
from mxrec._tf.library import ops

_TRACING = "tensorflow.python.eager.polymorphic_function"
_VECTORIZING = "tensorflow.python.ops.parallel_for"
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


def is_recorded(tensors: list[tf.Tensor]) -> bool | None:
    """Whether a tape records an op on one of these tensors, or None if only its kernel can tell.

    A function that is traced under a tape may be called later without one, and the other way round.
    """
    recorded = tf_internals.is_recorded(tensors)
    if tf.executing_eagerly():
        return recorded
    # It traces anew for each call, and makes a kernel take every output for one that is read.
    if any(stack.module_of(frame).startswith(_VECTORIZING) for frame in stack.frames()):
        return recorded
    traced = itertools.takewhile(
        lambda f: not stack.module_of(f).startswith(_TRACING), stack.frames()
    )
    values = (value for frame in traced for value in list(frame.f_locals.values()))
    own_tapes = (type(value) is tf.GradientTape and value._recording for value in values)
    return True if recorded and any(own_tapes) else None


def read_all(values: Sequence[Any]) -> list[Any]:
    """Reads those that are variables: with one op for all that are float32 and on the host.

    `unwanted` can trace each value back to its variable.
    """
    variables = {id(each): each for each in values if isinstance(each, tf.Variable)}
    plain = {key: tf_internals.watched_handle(v) for key, v in variables.items() if _is_plain(v)}
    read = {key: tf.convert_to_tensor(v) for key, v in variables.items() if key not in plain}
    if plain:
        with tf.device("CPU"):
            read |= zip(plain, ops.mxrec_read_variables(list(plain.values())), strict=True)
    for key, value in read.items():
        if tf_internals.has_one_handle(variables[key]):
            value._mxrec_handle = variables[key].handle
    return [read.get(id(each), each) for each in values]


def _is_plain(value: tf.Variable) -> bool:
    return (
        tf_internals.has_one_handle(value)
        and value.dtype == tf.float32
        and tf.DeviceSpec.from_string(value.device).device_type == "CPU"
    )


def read_through(passed_on: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    """Lets `unwanted` trace the output of an op that passes on a result of `read_all`."""
    passed_on._mxrec_handle = getattr(value, "_mxrec_handle", None)
    return passed_on


_unasked: contextvars.ContextVar[frozenset[int]] = contextvars.ContextVar(
    "unasked", default=frozenset()
)


@contextlib.contextmanager
def unasked(variables: Sequence[tf.Variable]) -> Iterator[None]:
    """These are among a tape's sources only so that their gradients can be discarded."""
    token = _unasked.set(frozenset(id(variable.handle) for variable in variables))
    try:
        yield
    finally:
        _unasked.reset(token)


def unwanted(values: list[tf.Tensor]) -> list[bool]:
    """In a gradient function: for each value, whether the tape is sure to discard its gradient.

    A tape takes the gradient of every variable that it watched, whichever it was asked for.
    """
    sources = _sources()
    if sources is None:
        return [False] * len(values)
    asked = {id(source) for source in sources} - _unasked.get()
    handles = (getattr(value, "_mxrec_handle", None) for value in values)
    return [handle is not None and id(handle) not in asked for handle in handles]


def _sources() -> Any:
    for frame in stack.frames():
        if stack.module_of(frame) == _TAPE:
            return frame.f_locals.get("sources")
        if not stack.module_of(frame).startswith(_FOR_ONE_CALL):
            break
    return None
