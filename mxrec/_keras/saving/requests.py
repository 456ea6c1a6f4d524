"""The parts that a call uses, as the gate between restores and requests names them."""

from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from mxrec._keras.anchor import dense_variables, tables_of
from mxrec._tf import keras_internals


def parts_of_layer(layer: keras.Layer) -> set[int]:
    """Returns the handles of its tables and variables, which is what a traced function captures."""
    variables = map(keras_internals.uncast_value, dense_variables(layer.variables))
    # A strategy's variable has a copy for each replica.
    copies = (each for variable in variables for each in getattr(variable, "values", [variable]))
    return {id(getattr(each, "handle", each)) for each in (*copies, *tables_of(layer))}


def parts_among(captured: Iterable[Any]) -> set[int]:
    return {id(tensor) for tensor in captured if tensor.dtype == tf.resource}
