"""Every use of a private part of TensorFlow. None of these has a public equivalent."""

import contextlib
import contextvars
import functools
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import trackable_object_graph_pb2
from tensorflow.python import pywrap_tfe
from tensorflow.python.checkpoint import checkpoint as checkpoints
from tensorflow.python.checkpoint import restore
from tensorflow.python.eager import record
from tensorflow.python.eager.polymorphic_function import concrete_function, polymorphic_function
from tensorflow.python.framework import (
    auto_control_deps,
    auto_control_deps_utils,
    kernels,
    op_def_registry,
)
from tensorflow.python.lib.io import _pywrap_file_io
from tensorflow.python.ops import gradients_util as gradients_util
from tensorflow.python.ops import resource_variable_ops
from tensorflow.python.saved_model import save_context

Trackable = tf.__internal__.tracking.Trackable
ConcreteFunction = concrete_function.ConcreteFunction
Function = polymorphic_function.Function
CheckpointPosition = restore.CheckpointPosition
RestoreCoordinator = checkpoints._CheckpointRestoreCoordinator
# The CheckpointPosition or RestoreCoordinator that is restoring an object now. It is set by
# mxrec/_keras/wrappers.py.
restoring: contextvars.ContextVar[Any] = contextvars.ContextVar("restoring", default=None)


def enclosing_graphs() -> Iterator[Any]:
    """Yields the graph that is being traced, and then those around it."""
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while graph is not None and graph.building_function:
        yield graph
        graph = graph.outer_graph


def current_function() -> Any:
    """Returns the graph of the `tf.function` being traced, and not that of a branch or a loop."""
    return next((graph for graph in enclosing_graphs() if not graph.is_control_flow_graph), None)


def by_name(op: tf.Operation, side: str, items: Iterable[Any]) -> dict[str, Any]:
    """Groups one item for each flat "input" or "output" of an op, by its argument names."""
    rest, arguments = iter(items), getattr(op_def_registry.get(op.type), f"{side}_arg")
    return {
        each.name: list(itertools.islice(rest, op.get_attr(each.number_attr)))
        if each.number_attr
        else next(rest)
        for each in arguments
    }


def list_unchecked(folder: str) -> list[str]:
    """Does what `tf.io.gfile.listdir` does, without first asking whether the folder exists."""
    return list(map(tf.compat.as_str_any, _pywrap_file_io.GetChildren(folder)))


def is_recording(tape: tf.GradientTape) -> bool:
    return tape._recording


def watched_handle(variable: tf.Variable) -> tf.Tensor:
    """Returns a variable's handle, and tells the tapes of the access as a read would."""
    resource_variable_ops.variable_accessed(variable)
    return variable.handle


def has_one_handle(variable: tf.Variable) -> bool:
    """Returns False for a strategy's variables, which have a handle for each replica."""
    is_resource = isinstance(variable, resource_variable_ops.BaseResourceVariable)
    return is_resource and not isinstance(variable, tf.distribute.DistributedValues)


def declare_read_only(op: str) -> None:
    """Makes an op in a function wait only for writes to its variables, and not for reads."""
    auto_control_deps_utils.register_read_only_resource_op(op)


def declare_prunable(op_type: str) -> None:
    """Lets a graph prune an op of this type if nothing uses its results.

    A write to a resource normally waits for every earlier read, which keeps those reads in the
    graph.
    """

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
    """Returns whether the next op could be differentiated (with respect to `tensor`, if given).

    In a graph the answer is always True, and the kernel skips the outputs that nothing reads.
    """
    if not tf.executing_eagerly():
        return True
    if tensor is None:
        return record.could_possibly_record()
    return record.should_record_backprop([tensor])


def is_any_tape_recording() -> bool:
    return record.could_possibly_record()


def is_recorded(tensors: list[tf.Tensor]) -> bool:
    """Returns whether a tape records, or is going to record, what is computed from these tensors.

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


def is_being_restored(part: Any) -> bool:
    """Returns whether the file that tf.train.Checkpoint is reading has values for this object."""
    restore = restoring.get()
    objects = getattr(restore, "object_by_proto_id", {}).items()
    return any(x is part and restore.object_graph_proto.nodes[n].attributes for n, x in objects)


def is_misplaced(edge: str, part: Any) -> bool:
    """Returns whether the file being restored has this edge, and it leads to another object."""
    if not isinstance(restore := restoring.get(), RestoreCoordinator):
        return False
    edges = (each for node in restore.object_graph_proto.nodes for each in node.children)
    given = [restore.object_by_proto_id.get(x.node_id) for x in edges if x.local_name == edge]
    return bool(given) and not any(each is part for each in given)


def names_being_restored() -> set[str] | None:
    """If tf.train.Checkpoint is about to restore an object, returns its arrays' saved names."""
    if not isinstance(position := restoring.get(), CheckpointPosition):
        return None
    return {each.checkpoint_key.rpartition("/")[2] for each in position.object_proto.attributes}


def objects_in_checkpoint(path: Any) -> Any:
    """Returns the nodes of a checkpoint's object graph.

    An unreadable file gives no nodes, and the restore itself then reports why.
    """
    graph = trackable_object_graph_pb2.TrackableObjectGraph()
    if isinstance(path, str | os.PathLike):
        with contextlib.suppress(tf.errors.OpError, RuntimeError, ValueError):
            reader = tf.train.load_checkpoint(os.fspath(path))
            graph.ParseFromString(reader.get_tensor("_CHECKPOINTABLE_OBJECT_GRAPH"))
    return graph.nodes


def root_of(checkpoint: tf.train.Checkpoint) -> Any:
    """Returns the object that was given as the checkpoint's `root`, or else the checkpoint."""
    return checkpoint._saver._graph_view.root


def is_exporting() -> bool:
    """Returns whether TensorFlow is writing a SavedModel."""
    return save_context.in_save_context()


def op_types(graph: tf.Graph) -> set[str]:
    """Returns the types of the ops in a graph and in the functions that it calls."""
    definition = graph.as_graph_def()
    bodies = [definition.node, *(function.node_def for function in definition.library.function)]
    return {node.op for body in bodies for node in body}


def untraced_copy(function: Any) -> Any:
    """Returns a tf.function of the same code. One that was loaded has no code, and stays."""
    if type(function) is not Function:
        return function
    return tf.function(function.python_function, function.input_signature, function._autograph)


def keywords_of(signature: Any) -> list[str]:
    """Returns the names of a loaded signature's inputs, in the order that `call_flat` takes."""
    return list(signature._arg_keywords)


def call_flat(function: Any, tensors: list[tf.Tensor]) -> Any:
    """Calls a concrete function with no check of its arguments, which is slow."""
    return function._call_flat(tensors, function.captured_inputs)


def unreplicated() -> Any:
    """Returns a scope that creates plain variables, which all replicas of a strategy share."""
    if not tf.distribute.has_strategy():
        return contextlib.nullcontext()
    create = resource_variable_ops.default_variable_creator_v2
    return tf.variable_creator_scope(lambda _, **arguments: create(**arguments))
