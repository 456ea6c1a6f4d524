"""Every use of a private part of TensorFlow. None has a public twin."""

import contextlib
import dataclasses
import functools
import os
from types import FrameType
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import trackable_object_graph_pb2
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import record
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.framework import auto_control_deps, auto_control_deps_utils, kernels
from tensorflow.python.ops import resource_variable_ops
from tensorflow.python.saved_model import save_context

from mxrec._base import stack

Trackable = tf.__internal__.tracking.Trackable


def watched_handle(variable: tf.Variable) -> tf.Tensor:
    """A variable's handle, with tapes told of the access as they are by a read."""
    resource_variable_ops.variable_accessed(variable)
    return variable.handle


def has_one_handle(variable: tf.Variable) -> bool:
    """A strategy's variables have one for each replica."""
    is_resource = isinstance(variable, resource_variable_ops.BaseResourceVariable)
    return is_resource and not isinstance(variable, tf.distribute.DistributedValues)


def declare_read_only(op: str) -> None:
    """In a function, such an op waits for writes to its variables, and not for other reads."""
    auto_control_deps_utils.register_read_only_resource_op(op)


def declare_prunable(op_type: str) -> None:
    """A write waits for the reads before it, which keeps them in a graph. This op it waits for
    only if something uses the op's results."""

    def forget_unused(op: tf.Operation, reads: Any, _writes: Any) -> bool:
        if op.type != op_type or not reads or any(output.consumers() for output in op.outputs):
            return False
        reads.clear()
        return True

    auto_control_deps.register_acd_resource_resolver(forget_unused)


@functools.cache
def has_gpu_kernel(op: str) -> bool:
    return any(k.device_type == "GPU" for k in kernels.get_registered_kernels_for_op(op).kernel)


def may_take_gradient(tensor: tf.Tensor | None = None) -> bool:
    """Whether the next op could be differentiated (with respect to `tensor`, if given).

    Any graph could be; there the kernel skips the outputs that nothing reads.
    """
    if not tf.executing_eagerly():
        return True
    if tensor is None:
        return record.could_possibly_record()
    return record.should_record_backprop([tensor])


def is_any_tape_recording() -> bool:
    return record.could_possibly_record()


def is_recorded(tensors: list[tf.Tensor]) -> bool:
    """Whether a tape is recording what is computed from any of these, or is going to.

    `tf.recompute_grad` pauses the tapes for its first pass, and takes the gradient in a second.
    """
    if not (tensors and pywrap_tfe.TFE_Py_TapeSetIsStopped()):
        return record.should_record_backprop(tensors)
    pywrap_tfe.TFE_Py_TapeSetRestartOnThread()
    try:
        return record.could_possibly_record()
    finally:
        pywrap_tfe.TFE_Py_TapeSetStopOnThread()


def refuse_xla() -> None:
    if not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None:
        raise ValueError(
            "XLA cannot compile mxrec's lookups. Set jit_compile=False, or look the ids up "
            "outside the compiled function and pass it the result."
        )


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


@dataclasses.dataclass(frozen=True)
class Restore:
    """How tf.train.Checkpoint has matched its file with objects, before it restores any."""

    nodes: Any
    objects: Any  # by the number of their node

    def has_values_for(self, part: Any) -> bool:
        return any(each is part and self.nodes[n].attributes for n, each in self.objects.items())

    def is_misplaced(self, edge: str, part: Any) -> bool:
        """Whether the file has an edge of this name, but not to what `part` gets."""
        edges = (each for node in self.nodes for each in node.children)
        given = [self.objects.get(each.node_id) for each in edges if each.local_name == edge]
        return bool(given) and not any(each is part for each in given)


def current_restore() -> Restore | None:
    for frame in stack.frames():
        if frame.f_code.co_name == "restore_saveables":
            owner = frame.f_locals["self"]
            return Restore(owner.object_graph_proto.nodes, owner.object_by_proto_id)
    return None


def names_being_restored() -> set[str] | None:
    """If tf.train.Checkpoint wants an object's tensors to restore it: those that its file has."""
    for frame in stack.frames():
        if frame.f_code.co_name == "_create_serialize_to_tensor_saveable":
            attributes = frame.f_locals["self"].object_proto.attributes
            return {each.checkpoint_key.rpartition("/")[2] for each in attributes}
    return None


def objects_in_checkpoint(path: Any) -> Any:
    """The nodes of its graph of objects. If it cannot be read, the restore itself will say why."""
    graph = trackable_object_graph_pb2.TrackableObjectGraph()
    if isinstance(path, str | os.PathLike):
        with contextlib.suppress(tf.errors.OpError, RuntimeError, ValueError):
            reader = tf.train.load_checkpoint(os.fspath(path))
            graph.ParseFromString(reader.get_tensor("_CHECKPOINTABLE_OBJECT_GRAPH"))
    return graph.nodes


def root_of(checkpoint: tf.train.Checkpoint) -> Any:
    """The object that was given as its `root`, or else the checkpoint itself."""
    return checkpoint._saver._graph_view.root


def is_exporting() -> bool:
    """Whether TensorFlow is writing a SavedModel."""
    return save_context.in_save_context()


def op_types(graph: tf.Graph) -> set[str]:
    """Those of a graph and of the functions that it calls."""
    definition = graph.as_graph_def()
    bodies = [definition.node, *(function.node_def for function in definition.library.function)]
    return {node.op for body in bodies for node in body}


def unreplicated() -> Any:
    """A scope whose variables are plain ones, which all replicas of a strategy share."""
    if not tf.distribute.has_strategy():
        return contextlib.nullcontext()
    create = resource_variable_ops.default_variable_creator_v2
    return tf.variable_creator_scope(lambda _, **arguments: create(**arguments))
