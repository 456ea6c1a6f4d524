"""`DistributedOptimizer`, and keeping dense weights the same on every rank."""

import contextlib
import contextvars
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mxrec._comm.transport import DENSE_OP
from mxrec._comm.world import current_world, joined_world
from mxrec._keras.anchor import Anchor
from mxrec._keras.training import shares, tickets
from mxrec._keras.training.keras_step import Scaling, has_own_apply
from mxrec._keras.training.table_step import TableUpdate, exchange
from mxrec._table import exchanges
from mxrec._tf import keras_internals
from mxrec._tf.autograph import do_not_convert
from mxrec._tf.in_turn import numpy_in_turn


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


def require_averaging() -> None:
    """Raises unless a DistributedOptimizer is taking this step."""
    if current_call.get() is None:
        raise RuntimeError(
            "Under mpirun, the ranks would drift apart with this optimizer. Pass it through "
            "mxrec.distributed.DistributedOptimizer last of all, after any LossScaleOptimizer."
        )


def _is_averaged(variable: Any) -> bool:
    return not getattr(variable, "overwrite_with_gradient", False)


class Call:
    """The state that one call of a DistributedOptimizer shares with the tables' step."""

    def __init__(self, scope: contextlib.ExitStack) -> None:
        self._scope = scope
        self.messages: Any = None  # the messages received, once table gradients are exchanged

    def go_on_after(self, step: Any) -> None:
        """Makes the dense update wait for the tables' step.

        A table's step that fails does so on every rank, and then no rank's dense weights change.
        """
        if not tf.executing_eagerly():
            self._scope.enter_context(tf.control_dependencies([step]))


# The call that is under way. If one DistributedOptimizer wraps another, it is the outermost one's.
current_call: contextvars.ContextVar[Call | None] = contextvars.ContextVar("call", default=None)


class Averaging:
    """Replaces one optimizer's `apply`, and first averages the gradients over the ranks."""

    def __init__(self, optimizer: keras.optimizers.Optimizer) -> None:
        self._optimizer = optimizer
        # This is None unless the instance has an `apply` of its own. The class's `apply` is looked
        # up at each call, because creating the first table wraps it.
        self._replaced = vars(optimizer).get("apply")
        # Runs before the first step, by when a lazily built model has its weights.
        self.prepare: Callable[[Sequence[Any]], None] = check_alike
        self._prepared = False

    @do_not_convert
    def __call__(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        if trainable_variables is None and not self._optimizer.built:
            raise ValueError("A DistributedOptimizer needs the variables beside their gradients.")
        if trainable_variables is None:
            trainable_variables = keras_internals.variables_trained_by(self._optimizer)
        variables = list(trainable_variables)
        if not self._prepared:
            with tf.init_scope():
                self.prepare([variable for variable in variables if _is_averaged(variable)])
            self._prepared = True
        with contextlib.ExitStack() as scope:
            call = None if current_call.get() else Call(scope)
            if call is not None:
                scope.callback(current_call.reset, current_call.set(call))
            may_clip = self._replaced is not None or has_own_apply(self._optimizer)
            passed = tickets.passed_on(grads, variables, may_clip)
            if call is not None:
                passed = shares.weighed(passed, variables)
            averaged = self._averaged(passed, variables, call)
            if self._replaced is None:
                type(self._optimizer).apply(self._optimizer, averaged, variables)
            else:
                self._replaced(averaged, variables)

    def _averaged(self, grads: list[Any], variables: list[Any], call: Call | None) -> list[Any]:
        present = [i for i, gradient in enumerate(grads) if gradient is not None]
        others = [i for i in present if not _is_averaged(variables[i])]
        dense = []
        for i in (i for i in present if _is_averaged(variables[i])):
            if _goes_by_rows(grads[i], variables[i]):
                grads[i] = _mean_by_rows(grads[i])
            else:
                dense.append(i)
        # A loss scale skips a step if any gradient is not finite, and all ranks must skip together.
        # So each adds zero times its tickets to the sum, which is NaN if any ticket is not finite.
        voters = others if isinstance(self._optimizer, keras.optimizers.LossScaleOptimizer) else []
        terms = [tf.convert_to_tensor(grads[i]) for i in dense]
        terms += [0 * tf.reduce_sum(grads[i]) for i in voters]
        updates = [
            TableUpdate(
                variables[i].table, variables[i], tf.convert_to_tensor(grads[i], tf.float32)
            )
            for i in others
            if isinstance(variables[i], Anchor)
        ]

        def add_up(flat: tf.Tensor) -> tf.Tensor:
            if call is None or not updates or (scaling := self._known_scaling()) is None:
                return _sum_over_ranks(flat)
            call.messages, total = exchange(updates, scaling, flat)
            return total

        for i, mean in zip(dense + voters, _means(terms, add_up), strict=True):
            grads[i] = mean if _is_averaged(variables[i]) else grads[i] + mean
        return grads

    def _known_scaling(self) -> Scaling | None:
        """Returns the scaling if the tables are sure to step by the gradients as given, else None.

        With it, their gradients can be sent while the dense ones are being averaged.
        """
        is_stock = type(self._optimizer).apply is keras.optimizers.Optimizer.apply
        if self._replaced or not is_stock or self._optimizer.gradient_accumulation_steps:
            return None
        return Scaling(tf.cast(self._optimizer.loss_scale_factor or 1.0, tf.float32))


# A sparse gradient is averaged by rows only if its weight has this many values. For a smaller
# weight, sending the whole gradient costs less than the two extra exchanges that rows need.
_LEAST_BY_ROWS = 2**16


def _sum_over_ranks(flat: tf.Tensor) -> tf.Tensor:
    world = joined_world()
    return numpy_in_turn(lambda own: [world.all_reduce(DENSE_OP, own)], [flat], [flat.dtype])[0]


def _means(tensors: list[tf.Tensor], add: Callable[[tf.Tensor], tf.Tensor]) -> list[tf.Tensor]:
    """Averages tensors over the ranks. They are joined into one vector, which `add` sums."""
    if not tensors:
        return []
    dtype = tf.float64 if any(tensor.dtype == tf.float64 for tensor in tensors) else tf.float32
    total = add(tf.concat([tf.reshape(tf.cast(tensor, dtype), [-1]) for tensor in tensors], 0))
    parts = tf.split(total / joined_world().size, [tf.size(tensor) for tensor in tensors])
    return [
        tf.cast(tf.reshape(part, tf.shape(tensor)), tensor.dtype)
        for part, tensor in zip(parts, tensors, strict=True)
    ]


def _goes_by_rows(gradient: Any, variable: Any) -> bool:
    return isinstance(gradient, tf.IndexedSlices) and math.prod(variable.shape) >= _LEAST_BY_ROWS


def _mean_by_rows(gradient: tf.IndexedSlices) -> tf.Tensor:
    """Averages a sparse gradient over the ranks, and sends only the rows that it touches.

    The result is dense, because not every optimizer accepts slices.
    """
    ranks = joined_world().size

    def gather(*arrays: np.ndarray) -> list[np.ndarray]:
        return [exchanges.send_rows("dense rows", each, [slice(None)] * ranks) for each in arrays]

    with tf.device("CPU"):
        distinct, places = tf.unique(gradient.indices)
        own = [distinct, tf.math.unsorted_segment_sum(gradient.values, places, tf.size(distinct))]
        indices, values = numpy_in_turn(gather, own, [each.dtype for each in own])
        values = tf.ensure_shape(values, [None, *gradient.values.shape[1:]]) / ranks
        indices = tf.ensure_shape(indices, [None])
        return tf.math.unsorted_segment_sum(values, indices, gradient.dense_shape[0])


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
