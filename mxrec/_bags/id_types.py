"""The type of ids while Keras wires a model, when it often takes them for floats."""

from typing import Any

import keras
import tensorflow as tf

from mxrec._bags.ids import check_key_dtype
from mxrec._base import stack
from mxrec._tf import keras_internals


def checked_ids(ids: Any, table_name: str) -> Any:
    """Refuses floats, but passes a placeholder that Keras may only have called one.

    If that one turns out to be right, the first real lookup refuses it.
    """
    if keras.backend.is_float_dtype(ids.dtype):
        is_traced = isinstance(ids, tf.Tensor | tf.RaggedTensor | tf.SparseTensor)
        if isinstance(ids, keras.KerasTensor):
            _type_made_up_inputs(ids)
            # Concatenate, among others, calls its output float whatever it is given.
            if not keras_internals.is_model_input(ids):
                return ids
        elif is_traced and keras_internals.is_wiring():
            # To build a subclassed model that it loads, Keras calls it on float placeholders.
            return tf.cast(ids, tf.int64)
        elif is_traced and keras_internals.is_tracing_spare_signature():
            message = f"Table '{table_name}' takes no floats. Export with an input_signature."
            with tf.control_dependencies([tf.debugging.Assert(False, [message])]):
                return tf.cast(ids, tf.int64)
    check_key_dtype(ids.dtype, table_name)
    return ids


def _type_made_up_inputs(ids: keras.KerasTensor) -> None:
    """A Sequential with no Input makes up one of floats, and would cast every id to that."""
    made_up: list[keras.Sequential] = []
    # With no call to go by, only a table that reads the input itself shows that it holds ids.
    dtype = "int64" if keras_internals.is_model_input(ids) else None
    for frame in stack.frames():
        if (model := keras_internals.sequential_without_input(frame)) is not None:
            made_up.append(model)
        elif made_up and (given := keras_internals.sequential_argument(frame)) is not None:
            if not keras.backend.is_float_dtype(given.dtype):
                dtype = "string" if given.dtype == "string" else "int64"
            elif not isinstance(given, keras.KerasTensor) and not keras_internals.is_wiring():
                return
    for model in made_up:
        keras_internals.declare_without_cast(model, dtype)
