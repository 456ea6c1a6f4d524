"""Every use of a private part or habit of TensorFlow or Keras. None has a public twin."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from tensorflow.python.eager import record
from tensorflow.python.framework import kernels
from tensorflow.python.ops import resource_variable_ops
from tensorflow.python.saved_model import save_context


def is_wiring() -> bool:
    """Whether Keras is tracing a layer only to learn its output shapes."""
    return in_symbolic_scope()


@contextlib.contextmanager
def _without_keras_scope(name: str) -> Iterator[None]:
    scope = global_state.get_global_attribute(name)
    global_state.set_global_attribute(name, None)
    try:
        yield
    finally:
        global_state.set_global_attribute(name, scope)


@contextlib.contextmanager
def creating_state() -> Iterator[None]:
    """Makes real variables and resources, even in a `build` that runs while tracing."""
    with tf.init_scope(), _without_keras_scope("stateless_scope"), tf.device("CPU"):
        yield


def uncast_value(variable: keras.Variable) -> Any:
    """A Keras variable's storage. Under mixed precision its `value` is a full, cast copy."""
    with _without_keras_scope("autocast_scope"):
        return variable.value


def watched_handle(variable: tf.Variable) -> tf.Tensor:
    """A variable's handle, with tapes told of the access as they are by a read."""
    resource_variable_ops.variable_accessed(variable)
    return variable.handle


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


def learning_rate_source(optimizer: keras.optimizers.Optimizer) -> Any:
    """The variable, schedule or callable behind an optimizer's `learning_rate`."""
    return optimizer._learning_rate


def refuse_xla() -> None:
    if not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None:
        raise ValueError(
            "XLA cannot compile mxrec's lookups. Set jit_compile=False, or look the ids up "
            "outside the compiled function and pass it the result."
        )


def is_accumulating(optimizer: Any) -> bool:
    """Whether a model's optimizer, if it has one, holds gradients that it has yet to apply."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    steps = getattr(inner, "gradient_accumulation_steps", None)
    return bool(steps and int(inner._iterations.numpy()) % steps)


def drop_accumulation(optimizer: Any) -> None:
    """Takes the optimizer back to the start of its unfinished accumulation."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    for total in inner._accumulated_gradients:
        total.assign(tf.zeros_like(total.value))
    inner._iterations.assign_sub(inner._iterations.value % inner.gradient_accumulation_steps)


def layers_of(model: keras.Layer, kind: type) -> list[Any]:
    return [layer for layer in model._flatten_layers() if isinstance(layer, kind)]


def refresh_constants(model: keras.Layer) -> bool:
    """After variables are assigned: a Normalization layer reads copies of its own. True if any."""
    layers = [layer for layer in layers_of(model, keras.layers.Normalization) if layer.built]
    for layer in layers:
        layer.finalize_state()
    return bool(layers)


def serialize_as_shared(part: Any) -> dict[str, Any]:
    """A config that loads as one object, however many parts of a saved model hold it."""
    # Keras marks an object as shared from its second serialisation on.
    keras.saving.serialize_keras_object(part)
    return keras.saving.serialize_keras_object(part)


def is_exporting() -> bool:
    """Whether TensorFlow is writing a SavedModel."""
    return save_context.in_save_context()
