"""Refuses the ids that a functional model would change by casting them to its `Input`'s type."""

import weakref
from collections.abc import Callable
from typing import Any

import keras
import ml_dtypes
import tensorflow as tf

from mxrec._bags.ids import as_tensor
from mxrec._keras.anchor import tables_of
from mxrec._tf import keras_internals

_readers: "weakref.WeakKeyDictionary[Any, dict[int, str]]" = weakref.WeakKeyDictionary()


def convert_inputs(stock: Callable[..., Any], model: Any, values: list[Any]) -> list[Any]:
    """Checks ids before a functional model casts each input to the type of its `Input`.

    A table cannot check them itself, since it sees them only after the cast.
    """
    if not keras_internals.is_cast_to(model.inputs[0]):
        return [keras.ops.convert_to_tensor(value, sparse=False) for value in values]
    return stock(model, values if keras_internals.is_symbolic() else _checked(model, values))


def _checked(model: Any, values: list[Any]) -> list[Any]:
    """Adds a check to each input that carries ids. Integers of the right type need none."""
    if model not in _readers:
        _readers[model] = _tables_by_tensor(model)
    if not (readers := _readers[model]):
        return values
    return [
        _if_exact(as_tensor(value), given, readers[id(given)])
        if id(given) in readers and _may_change(value, given)
        else value
        for value, given in zip(values, keras.tree.flatten(model.inputs), strict=False)
    ]


def _is_integer(tensor: keras.KerasTensor) -> bool:
    return "int" in tensor.dtype


def _may_change(value: Any, given: keras.KerasTensor) -> bool:
    if value is None or given.dtype in ("string", "bool"):
        return False
    has_its_type = getattr(getattr(value, "dtype", None), "name", None) == given.dtype
    return not (has_its_type and _is_integer(given))


def _tables_by_tensor(model: Any) -> dict[int, str]:
    """Maps the `id` of each tensor that may carry a table's ids to that table's name.

    A float tensor counts only if it is cast to integers. Any other holds weights, or measurements
    that will be put in bins.
    """
    readers: dict[int, str] = {}
    for call in reversed(keras_internals.calls_in(model)):
        layer = call.operation
        names = [readers[id(output)] for output in call.outputs if id(output) in readers]
        if isinstance(layer, keras.Layer) and (tables := tables_of(layer)):
            names = [tables[0].name]
        if names:
            is_cast = keras_internals.is_cast(layer) and _is_integer(call.outputs[0])
            read = [tensor for tensor in call.input_tensors if is_cast or _is_integer(tensor)]
            readers |= dict.fromkeys(map(id, read), names[0])
    return readers


def _holds_exactly(floats: tf.Tensor) -> tf.Tensor:
    """Returns where the floats are so small that no two ids can have been rounded to one."""
    return tf.abs(floats) < 2.0 ** (ml_dtypes.finfo(floats.dtype.as_numpy_dtype).nmant + 1)


def _if_exact(value: Any, given: keras.KerasTensor, table_name: str) -> Any:
    """Returns `value`, behind an assertion that the cast to the input's type changes no id."""
    flat = (
        value.flat_values if isinstance(value, tf.RaggedTensor) else getattr(value, "values", value)
    )
    if not (flat.dtype.is_floating or flat.dtype.is_integer):
        return value
    cast = tf.cast(flat, given.dtype)
    if cast.dtype.is_floating:
        exact = _holds_exactly(cast)
    elif flat.dtype.is_floating:
        exact = (tf.cast(cast, flat.dtype) == flat) & _holds_exactly(flat)
    elif cast.dtype.size < 8:
        exact = tf.cast(cast, flat.dtype) == flat
    else:
        # A cast to 64 bits keeps ids distinct, even if it changes their sign.
        return value
    message = (
        f"The input '{given.name}' is {given.dtype} and was given {flat.dtype.name} values, so a "
        f"cast could change the ids of table '{table_name}'. Keep ids as int64 from the data to "
        "every Input, and fill gaps with an integer such as the table's padding_idx."
    )
    with tf.control_dependencies([tf.debugging.Assert(tf.reduce_all(exact), [message])]):
        return tf.nest.map_structure(tf.identity, value, expand_composites=True)
