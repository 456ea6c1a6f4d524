"""`DistributedOptimizer`, and keeping dense weights the same on every rank."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mxrec._comm.world import current_world, joined_world
from mxrec._tf import keras_internals
from mxrec._tf.in_turn import in_turn


def DistributedOptimizer(optimizer: Any) -> keras.optimizers.Optimizer:
    """Makes a Keras optimizer average its dense gradients over the ranks.

    It changes the optimizer in place and returns it. The class and the variables stay as they
    are, so callbacks work on it and its saved state loads on any number of ranks. Outside mpirun
    it changes nothing.

    Under the `mixed_float16` policy it adds the `LossScaleOptimizer` that `compile` would, since
    that must be on the inside.
    """
    optimizer = keras.optimizers.get(optimizer)
    if optimizer is None:
        raise ValueError("`optimizer` must be a Keras optimizer or its name. Received: None")
    if current_world() is None or averaging_of(optimizer) is not None:
        return optimizer
    scales = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    if keras.config.dtype_policy().name == "mixed_float16" and not scales:
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    optimizer.apply = Averaging(optimizer)
    return optimizer


def averaging_of(optimizer: Any) -> "Averaging | None":
    apply = getattr(optimizer, "apply", None)
    return apply if isinstance(apply, Averaging) else None


def require_averaging(outermost: Any) -> None:
    if averaging_of(outermost) is None:
        raise RuntimeError(
            "Under mpirun, the ranks would drift apart with this optimizer. Pass it through "
            "mxrec.distributed.DistributedOptimizer last of all, after any LossScaleOptimizer."
        )


def _is_averaged(variable: Any) -> bool:
    return not getattr(variable, "overwrite_with_gradient", False)


class Averaging:
    """Stands in for one optimizer's `apply`."""

    def __init__(self, optimizer: keras.optimizers.Optimizer) -> None:
        self._optimizer = optimizer
        self._apply = optimizer.apply
        # Runs before the first step, by when a lazily built model has its weights.
        self.prepare: Callable[[Sequence[Any]], None] = check_alike
        self._prepared = False

    @tf.autograph.experimental.do_not_convert
    def __call__(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        if trainable_variables is None:
            raise ValueError("A DistributedOptimizer needs the variables beside their gradients.")
        variables, grads = list(trainable_variables), list(grads)
        if not self._prepared:
            with tf.init_scope():
                self.prepare([variable for variable in variables if _is_averaged(variable)])
            self._prepared = True
        present = [i for i, gradient in enumerate(grads) if gradient is not None]
        dense = [i for i in present if _is_averaged(variables[i])]
        terms = [tf.convert_to_tensor(grads[i]) for i in dense]
        # A loss scale skips a step if any gradient is not finite. Zero times the tables' tickets
        # tells every rank whether theirs were.
        scales = isinstance(self._optimizer, keras.optimizers.LossScaleOptimizer)
        tickets = [i for i in present if scales and not _is_averaged(variables[i])]
        means = _means(terms + [0 * tf.reduce_sum(grads[i]) for i in tickets])
        for i, mean in zip(dense + tickets, means, strict=True):
            grads[i] = mean if _is_averaged(variables[i]) else grads[i] + mean
        self._apply(grads, variables)


def _means(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
    if not tensors:
        return []
    world = joined_world()
    dtype = tf.float64 if any(tensor.dtype == tf.float64 for tensor in tensors) else tf.float32
    flat = tf.concat([tf.reshape(tf.cast(tensor, dtype), [-1]) for tensor in tensors], 0)
    (total,) = in_turn(lambda a: [world.all_reduce("dense all-reduce", a)], [flat], [dtype])
    parts = tf.split(total / world.size, [tf.size(tensor) for tensor in tensors])
    return [
        tf.cast(tf.reshape(part, tf.shape(tensor)), tensor.dtype)
        for part, tensor in zip(parts, tensors, strict=True)
    ]


def broadcast(variables: Sequence[Any]) -> None:
    """Gives every rank the values of rank 0."""
    for variable in variables:
        variable.assign(joined_world().broadcast("dense weights", np.asarray(variable.numpy())))


def check_alike(variables: Sequence[Any]) -> None:
    checksums = [zlib.crc32(variable.numpy().tobytes()) for variable in variables]
    first, *others = joined_world().all_gather("comparing dense weights", checksums)
    for rank, theirs in enumerate(others, 1):
        if theirs != first:
            pairs = zip(variables, first, theirs, strict=False)
            names = [getattr(variable, "path", variable.name) for variable, a, b in pairs if a != b]
            raise RuntimeError(
                f"The dense weights {names or 'of the model'} differ between ranks 0 and {rank}. "
                "Add mxrec.callbacks.Distributed() to fit or, in a loop of your own, call "
                "mxrec.distributed.broadcast_weights(model) first. Train every weight with a "
                "DistributedOptimizer."
            )


def check_model(model: keras.Layer) -> None:
    """Raises if ranks hold different values of a weight that is trained."""
    if current_world() is not None:
        check_alike([weight for weight in model.trainable_weights if _is_averaged(weight)])


def broadcast_weights(model: keras.Layer) -> None:
    """Gives every rank rank 0's dense weights. `mxrec.callbacks.Distributed` does so for `fit`."""
    if current_world() is not None:
        broadcast([weight for weight in model.weights if _is_averaged(weight)])
        keras_internals.refresh_constants(model)
