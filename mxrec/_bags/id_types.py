"""Checks the type of ids, which Keras often takes for floats while it builds a model."""

import contextvars
from typing import Any

import keras
import tensorflow as tf

from mxrec._bags.ids import check_key_dtype
from mxrec._tf import keras_internals

# The Sequential models that are being built, innermost first. An entry is either a model that has
# created its own Input, or the argument of the call that is building a model.
building: contextvars.ContextVar[tuple[Any, ...]] = contextvars.ContextVar("building", default=())


def checked_ids(ids: Any, table_name: str) -> Any:
    """Refuses floats, except for a placeholder whose type Keras may only have guessed.

    If the ids really are floats, the first real lookup refuses them.
    """
    if keras.backend.is_float_dtype(ids.dtype):
        is_traced = isinstance(ids, tf.Tensor | tf.RaggedTensor | tf.SparseTensor)
        if isinstance(ids, keras.KerasTensor):
            _retype_made_up_inputs(ids)
            # Concatenate, among others, declares a float output whatever it is given.
            if not keras_internals.is_model_input(ids):
                return ids
        elif is_traced and keras_internals.is_symbolic():
            # To build a subclassed model that it loads, Keras calls it on float placeholders.
            return tf.cast(ids, tf.int64)
        elif is_traced and keras_internals.is_tracing_spare_signature():
            message = f"Table '{table_name}' takes no floats. Export with an input_signature."
            with tf.control_dependencies([tf.debugging.Assert(False, [message])]):
                return tf.cast(ids, tf.int64)
    check_key_dtype(ids.dtype, table_name)
    return ids


def _retype_made_up_inputs(ids: keras.KerasTensor) -> None:
    """Corrects the float Input that a Sequential creates for itself, which would cast the ids."""
    made_up: list[keras.Sequential] = []
    # If no call shows the real type, the input is known to be int64 only if it feeds the table
    # directly.
    dtype = "int64" if keras_internals.is_model_input(ids) else None
    for entry in building.get():
        if isinstance(entry, keras.Sequential):
            made_up.append(entry)
        elif made_up and hasattr(entry, "dtype"):
            if not keras.backend.is_float_dtype(entry.dtype):
                dtype = "string" if entry.dtype == "string" else "int64"
            elif not isinstance(entry, keras.KerasTensor) and not keras_internals.is_symbolic():
                return
    for model in made_up:
        keras_internals.declare_without_cast(model, dtype)
