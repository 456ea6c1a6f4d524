"""Every use of a private part of TensorFlow. None has a public twin."""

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
from tensorflow.python.eager.polymorphic_function import concrete_function
from tensorflow.python.framework import (
    auto_control_deps,
    auto_control_deps_utils,
    kernels,
    op_def_registry,
)
from tensorflow.python.ops import resource_variable_ops
from tensorflow.python.saved_model import save_context

Trackable = tf.__internal__.tracking.Trackable
ConcreteFunction = concrete_function.ConcreteFunction
CheckpointPosition = restore.CheckpointPosition
RestoreCoordinator = checkpoints._CheckpointRestoreCoordinator
# The one of those last two that is restoring an object now. mxrec/_keras/wrappers.py sets it.
restoring: contextvars.ContextVar[Any] = contextvars.ContextVar("restoring", default=None)


def enclosing_graphs() -> Iterator[Any]:
    """Yields the graph that is being traced, and then those around it."""
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while graph is not None and graph.building_function:
        yield graph
        graph = graph.outer_graph


def current_function() -> Any:
    """Returns the graph of the `tf.function` that is being traced. Branches and loops are in it."""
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


def is_recording(tape: tf.GradientTape) -> bool:
    return tape._recording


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


def is_being_restored(part: Any) -> bool:
    """Returns whether the file that tf.train.Checkpoint is reading has values for this object."""
    restore = restoring.get()
    objects = getattr(restore, "object_by_proto_id", {}).items()
    return any(x is part and restore.object_graph_proto.nodes[n].attributes for n, x in objects)


def is_misplaced(edge: str, part: Any) -> bool:
    """Returns whether that file has an edge of this name, which leads to another object."""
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
