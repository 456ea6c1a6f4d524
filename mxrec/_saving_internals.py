"""The private parts of TensorFlow and Keras that saving needs. None has a public twin."""

from types import FrameType
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.framework import auto_control_deps_utils


def variables_trained_by(optimizer: Any) -> list[Any]:
    """Those that it was built for, in the order of their slots."""
    return list(optimizer._trainable_variables)


def running_graph(frame: FrameType) -> tf.Graph | None:
    """The graph of a tf.function, if this frame is the one that waits for it."""
    if frame.f_code is not ConcreteFunction._call_flat.__code__:
        return None
    function = frame.f_locals.get("self")
    return None if function is None else function.graph


def captured(graph: tf.Graph) -> tuple[set[int], set[int]]:
    """The `id` of each tensor that a function's graph captures, and of those it may write to."""
    read = auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph)
    only_read = {id(graph.inputs[index]) for index in read}
    return (
        {id(outer) for outer, _ in graph.captures},
        {id(outer) for outer, inner in graph.captures if id(inner) not in only_read},
    )
