"""Finds out what the gradient tapes around a lookup want of it."""

import contextvars
import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from mxrec._base import stack
from mxrec._tf import tf_internals
from mxrec._tf.library import ops

# The tapes that were entered while each function was traced.
_tapes: weakref.WeakKeyDictionary[tf.Graph, weakref.WeakSet[Any]] = weakref.WeakKeyDictionary()
# During `tape.gradient`: the function that calls it, and the `id` of the handle of each anchor
# whose gradient it will discard.
discarding: contextvars.ContextVar[tuple[Any, Any]] = contextvars.ContextVar(
    "discarding", default=(None, ())
)


def note_tape(tape: tf.GradientTape) -> None:
    if (graph := tf_internals.current_function()) is not None:
        _tapes.setdefault(graph, weakref.WeakSet()).add(tape)


def is_recorded(tensors: list[tf.Tensor]) -> bool | None:
    """Returns whether a tape records an op on these tensors, or None if only the kernel can tell.

    A function that is traced under a tape may be called later without one, and the other way round.
    So in a graph, only a tape that was entered inside the function gives a sure answer.
    """
    recorded = tf_internals.is_recorded(tensors)
    # tf.vectorized_map traces anew for each call, and hides from a kernel which outputs are read.
    if tf.executing_eagerly() or any(".parallel_for." in module for module, _ in stack.callers()):
        return recorded
    graph = tf_internals.current_function()
    own_tapes = _tapes.get(graph, ()) if graph else ()
    return True if recorded and any(map(tf_internals.is_recording, own_tapes)) else None


def read_all(values: Sequence[Any]) -> list[Any]:
    """Replaces each variable by its value. One op reads all float32 variables on the host.

    `is_discarded` can trace each result back to its variable.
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
    """Marks `passed_on` as a copy of `value` from `read_all`, so `is_discarded` can trace it."""
    passed_on._mxrec_handle = getattr(value, "_mxrec_handle", None)
    return passed_on


def is_discarded(value: tf.Tensor) -> bool:
    """In a gradient function, returns whether the tape is sure to discard this value's gradient.

    Inside an inner `tf.function` the answer is False, because its backward pass is reused by later
    calls, which may want the gradient.
    """
    graph, handles = discarding.get()
    is_listed = id(getattr(value, "_mxrec_handle", None)) in handles
    return is_listed and graph is tf_internals.current_function()
