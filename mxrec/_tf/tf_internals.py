"""The private parts of TensorFlow and Keras that saving needs. None has a public twin."""

from types import FrameType
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.framework import auto_control_deps_utils


def variables_trained_by(optimizer: Any) -> list[Any]:
    """Those that it was built for, in the order of their slots."""
    return list(optimizer._trainable_variables)


def slot_owners(optimizer: Any) -> dict[int, Any]:
    """By the `id` of each slot, the variable that it belongs to.

    An optimizer keeps its slots in lists that have an entry for each variable.
    """
    trained = variables_trained_by(optimizer)
    owners: dict[int, Any] = {}
    for name, value in vars(optimizer).items():
        parts = list(value) if isinstance(value, list | tuple) else [value]
        inner = [part for part in parts if isinstance(part, keras.optimizers.Optimizer)]
        for each in inner:
            owners |= slot_owners(each)
        if isinstance(value, list) and len(parts) == len(trained) and name != "_variables":
            owners |= zip(map(id, parts), trained, strict=True)
    return owners


def running_graph(frame: FrameType) -> tf.Graph | None:
    """The graph of a tf.function, if this frame is the one that waits for it."""
    if frame.f_code is not ConcreteFunction._call_flat.__code__:
        return None
    function = frame.f_locals.get("self")
    return None if function is None else function.graph


def written_captures(graph: tf.Graph) -> set[int]:
    """The `id` of each tensor that a function's graph captures and may write to."""
    read = auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph)
    only_read = {id(graph.inputs[index]) for index in read}
    return {id(outer) for outer, inner in graph.captures if id(inner) not in only_read}
