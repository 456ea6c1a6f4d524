"""Refuses the ids that a functional model would change by casting them to its `Input`'s type."""

from typing import Any

import keras
import ml_dtypes
import tensorflow as tf

from mxrec._bags.ids import as_tensor
from mxrec._tf import keras_internals
from mxrec._training.anchor import tables_of


def checked(model: Any, values: list[Any]) -> list[Any]:
    """Values that have their input's type already are returned as they are, at no cost."""
    inputs = keras.tree.flatten(model.inputs)
    if keras_internals.is_wiring() or not any(map(_may_change, values, inputs)):
        return values
    readers = _tables_by_input(model)
    return [
        _if_exact(as_tensor(value), given, readers[id(given)])
        if id(given) in readers and _may_change(value, given)
        else value
        for value, given in zip(values, inputs, strict=False)
    ]


def _may_change(value: Any, given: keras.KerasTensor) -> bool:
    if value is None or "int" not in given.dtype or not keras_internals.is_cast_to(given):
        return False
    return getattr(getattr(value, "dtype", None), "name", None) != given.dtype


def _tables_by_input(model: Any) -> dict[int, str]:
    """By the `id` of each tensor that leads to a table's first argument, that table's name."""
    readers: dict[int, str] = {}
    for call in reversed(keras_internals.calls_in(model)):
        layer, read = call.operation, call.input_tensors
        names = [readers[id(output)] for output in call.outputs if id(output) in readers]
        if isinstance(layer, keras.Layer) and (tables := tables_of(layer)):
            names = [tables[0]._config.name]
            read = keras.tree.flatten(call.arguments.args[:1]) or read
        if names:
            readers |= dict.fromkeys(map(id, read), names[0])
    return readers


def _if_exact(value: Any, given: keras.KerasTensor, table_name: str) -> Any:
    """`value`, readable only once it has proved to survive the cast."""
    flat = (
        value.flat_values if isinstance(value, tf.RaggedTensor) else getattr(value, "values", value)
    )
    if not (flat.dtype.is_floating or flat.dtype.is_integer):
        return value
    # Between 64-bit types a cast keeps ids distinct, even if it changes their sign.
    if flat.dtype.is_integer and tf.as_dtype(given.dtype).size == 8:
        return value
    exact = tf.cast(tf.cast(flat, given.dtype), flat.dtype) == flat
    if flat.dtype.is_floating:
        # From here on, neighbouring ids may have been rounded to one float.
        exact &= tf.abs(flat) < 2.0 ** (ml_dtypes.finfo(flat.dtype.as_numpy_dtype).nmant + 1)
    message = (
        f"The input '{given.name}' is {given.dtype} and was given {flat.dtype.name} values, so a "
        f"cast could change the ids of table '{table_name}'. Keep ids as int64 from the data to "
        "every Input, and fill gaps with an integer such as the table's padding_idx."
    )
    with tf.control_dependencies([tf.debugging.Assert(tf.reduce_all(exact), [message])]):
        return tf.nest.map_structure(tf.identity, value, expand_composites=True)
