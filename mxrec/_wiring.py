"""The type of ids while Keras wires a model, when it often takes them for floats."""

from typing import Any

import keras
import tensorflow as tf

from mxrec import _ids, _internals, _stack


def checked_ids(ids: Any, table_name: str) -> Any:
    """Refuses floats, but passes a placeholder that Keras may only have called one.

    If that one turns out to be right, the first real lookup refuses it.
    """
    if keras.backend.is_float_dtype(ids.dtype):
        if isinstance(ids, keras.KerasTensor):
            _type_made_up_inputs(table_name)
            # Concatenate, among others, calls its output float whatever it is given.
            if not _internals.is_model_input(ids):
                return ids
        elif isinstance(ids, tf.Tensor) and _internals.is_wiring():
            # To build a subclassed model that it loads, Keras calls it on float placeholders.
            return tf.cast(ids, tf.int64)
        elif isinstance(ids, tf.Tensor) and _internals.is_tracing_spare_signature():
            message = f"Table '{table_name}' takes no floats. Export with an input_signature."
            with tf.control_dependencies([tf.debugging.Assert(False, [message])]):
                return tf.cast(ids, tf.int64)
    _ids.check_key_dtype(ids.dtype, table_name)
    return ids


def _type_made_up_inputs(table_name: str) -> None:
    """A Sequential with no Input makes up one of floats, and would cast every id to that."""
    made_up: list[keras.layers.InputLayer] = []
    dtype = "int64"
    for frame in _stack.frames():
        if (layer := _internals.made_up_input(frame)) is not None:
            made_up.append(layer)
        elif made_up and (given := _internals.sequential_argument(frame)) is not None:
            if not isinstance(given, keras.KerasTensor) and not _internals.is_wiring():
                _ids.check_key_dtype(given.dtype, table_name)
            if given.dtype == "string":
                dtype = "string"
    for layer in made_up:
        _internals.set_input_dtype(layer, dtype)
