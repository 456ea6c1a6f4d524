"""Every method of Keras and TensorFlow that mxrec wraps. `WRAPPERS` lists them.

Each wrapper's docstring gives its reason. A call that involves no table keeps its result.
"""

import contextlib
import contextvars
import copy
import functools
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from mxrec._bags import id_types, kernels
from mxrec._base import gate
from mxrec._base.runtime import set_to
from mxrec._comm.world import current_world
from mxrec._keras import input_casts, projector
from mxrec._keras.anchor import Anchor, table_of, tables_of
from mxrec._keras.matching import keras_files, reloaded, tensorflow_files
from mxrec._keras.saving import requests, statistics
from mxrec._keras.table_weights import refuse_plain
from mxrec._keras.training import (
    averaging,
    distributed_callback,
    keras_step,
    shares,
    step_guard,
    stepping,
    tickets,
)
from mxrec._tf import custom_gradients, keras_internals, tapes, tf_internals
from mxrec._tf.autograph import do_not_convert

# A wrapper takes the stock method first, and then that method's own arguments.
_Stock = Callable[..., Any]


# A callback may put work here that must follow every other callback's, or an exception in `fit`.
after_fit: contextvars.ContextVar[Any] = contextvars.ContextVar("after fit", default=None)


def _pairs(optimizer: Any, grads: Any, variables: Any) -> tuple[list[tuple[Any, Any]], bool]:
    """Returns the pairs, and whether a table has a gradient. Keras reports faulty arguments."""
    if variables is None:
        variables = keras_internals.variables_trained_by(optimizer)
    pairs = list(zip(grads, variables, strict=False))
    has_ticket = any(g is not None and table_of(variable) is not None for g, variable in pairs)
    return pairs, has_ticket and len(grads) == len(variables)


@do_not_convert
def _apply(stock: _Stock, self: Any, grads: Any, trainable_variables: Any = None) -> Any:
    """Keras would only overwrite an anchor with its gradient. This steps the anchor's table."""
    variables = None if trainable_variables is None else list(trainable_variables)
    pairs, has_ticket = _pairs(self, grads, variables)
    with step_guard.counted(id(variable) for _, variable in pairs):
        if not has_ticket:
            return stock(self, grads, variables)
        with step_guard.signals_deferred():
            return stepping.step(self, pairs, functools.partial(stock, self))


@do_not_convert
def _apply_outer(stock: _Stock, self: Any, grads: Any, trainable_variables: Any = None) -> Any:
    """An optimizer that holds others reads each gradient, which would compute a ticket's norm."""
    pairs, has_ticket = _pairs(self, grads, trainable_variables)
    if not has_ticket:
        return stock(self, grads, trainable_variables)
    # This optimizer may skip a step, or hide the dense weights from the inner step's own check.
    if current_world() is not None:
        averaging.require_averaging()
    variables = [variable for _, variable in pairs]
    grads = tickets.passed_on(grads, variables, keras_step.holds_own_apply(self))
    with step_guard.counted(map(id, variables)), step_guard.signals_deferred():
        return stock(self, grads, trainable_variables)


def _note_loss_scale(stock: _Stock, self: Any, *arguments: Any, **keywords: Any) -> Any:
    """A loss scale leaves tickets scaled, so the optimizer inside it must know the scale.

    This method is private, but under a strategy the public `apply` runs in another thread.
    """
    with set_to(keras_step.scalers, (self, *keras_step.scalers.get())):
        return stock(self, *arguments, **keywords)


def _add_slot(stock: _Stock, self: Any, reference_variable: Any, *rest: Any, **named: Any) -> Any:
    """A strategy would put a slot beside the anchor, which is not one of its variables."""
    add = keras_internals.add_slot_anywhere if isinstance(reference_variable, Anchor) else stock
    return add(self, reference_variable, *rest, **named)


def _run_function(stock: _Stock, self: Any, *arguments: Any, **keywords: Any) -> Any:
    """A save in another thread must know of a running step, and a restore of a running request."""
    trained = step_guard.trained_by(self.graph)
    with (
        gate.Call(lambda: requests.parts_among(self.captured_inputs)),
        step_guard.counted(trained) if trained else contextlib.nullcontext(),
    ):
        return stock(self, *arguments, **keywords)


def _run_layer(stock: _Stock, self: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """A restore in another thread must wait for an eager call, and for all batches of `predict`."""
    if not tf.executing_eagerly():
        return stock(self, *arguments, **keywords)
    with gate.Call(lambda: requests.parts_of_layer(self)):
        return stock(self, *arguments, **keywords)


def _call_function(stock: _Stock, self: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """An export must neither use a function's traces of the live tables, nor leave it its own."""
    function = tf_internals.untraced_copy(self) if kernels.is_exporting() else self
    return stock(function, *arguments, **keywords)


def _note_tape(stock: _Stock, self: Any) -> Any:
    """A lookup with no `training` must tell a function's own tape from one around its tracing."""
    tapes.note_tape(self)
    return stock(self)


def _gradient(stock: _Stock, self: Any, target: Any, sources: Any, *rest: Any, **named: Any) -> Any:
    """Code that clips gradients by a norm must see the norm of the rows' gradient.

    A table must also drop a gradient that the tape computed although nobody asked for it.
    """
    found = tickets.only_those_asked_for(
        lambda asked: stock(self, target, asked, *rest, **named), sources, self.watched_variables()
    )
    return tickets.with_norms(found, sources)


def _graph_gradients(stock: _Stock, ys: Any, xs: Any, *arguments: Any, **keywords: Any) -> Any:
    """Tickets from `tf.gradients` need their norms too. All of its public names call this."""
    return tickets.with_norms(stock(ys, xs, *arguments, **keywords), xs)


def _register_gradient(stock: _Stock, self: Any, gradient: _Stock) -> _Stock:
    """TensorFlow keeps each traced `tf.custom_gradient` for ever, with the tables in its graph."""
    is_custom = self._op_type.startswith("CustomGradient-")
    stock(self, custom_gradients.entry_for(gradient) if is_custom else gradient)
    return gradient


def _count_samples(
    stock: _Stock, self: Any, y_true: Any, y_pred: Any, sample_weight: Any = None
) -> Any:
    """Under mpirun, a rank's gradient is weighed by the number of samples in its loss."""
    shares.note_loss(self, y_pred, sample_weight)
    return stock(self, y_true, y_pred, sample_weight)


def _evaluate(
    stock: _Stock, self: Any, *arguments: Any, _trains: bool = False, **named: Any
) -> Any:
    """Under mpirun, each rank would report the metrics of its own samples."""
    averages = _trains and averaging.averaging_of(getattr(self, "optimizer", None))
    if not (averages or any(table.shards > 1 for table in tables_of(self))):
        return stock(self, *arguments, **named)
    call = inspect.signature(stock).bind(self, *arguments, **named)
    call.arguments["callbacks"] = distributed_callback.with_distributed(
        call.arguments.get("callbacks")
    )
    return stock(*call.args, **call.kwargs)


def _fit(stock: _Stock, self: Any, *arguments: Any, **keywords: Any) -> Any:
    """`fit` needs joined metrics too, and work that runs after every callback or an exception."""
    with contextlib.ExitStack() as last_work, set_to(after_fit, last_work):
        return _evaluate(stock, self, *arguments, _trains=True, **keywords)


def _note_missing_input(stock: _Stock, self: Any, input_shape: Any = None) -> Any:
    """A Sequential with no Input makes up a float one, which a table must correct."""
    made_up = () if keras_internals.has_input_layer(self) else (self,)
    with set_to(id_types.building, (*made_up, *id_types.building.get())):
        return stock(self, input_shape)


def _note_first_call(stock: _Stock, self: Any, call_spec: Any) -> Any:
    """The first call of such a Sequential shows the real type of its input."""
    with set_to(id_types.building, (call_spec.first_arg, *id_types.building.get())):
        return stock(self, call_spec)


def _set_state_tree(stock: _Stock, self: Any, state_tree: Mapping[str, Any]) -> None:
    """A tree that has the optimizer's slots also sets the state of the tables that follow it."""
    stock(self, state_tree)
    for anchor in self.trainable_variables if "optimizer_variables" in state_tree else ():
        if isinstance(anchor, Anchor) and anchor.table.config.optimizer.follows:
            value = state_tree.get("trainable_variables", {})
            for name in anchor.path.split("/"):
                value = value.get(name, {})
            if not isinstance(value, Mapping):
                anchor.set(value, with_optimizer=True)


def _count_rows(stock: _Stock, weights: Any) -> Any:
    """A summary must count a table's rows, and not the floats of its anchor."""
    return stock([each.matrix_spec() if isinstance(each, Anchor) else each for each in weights])


def _draw_rows(stock: _Stock, self: Any, epoch: int) -> Any:
    """TensorBoard must draw a sample of a table's rows, and not the zeros of its anchor."""
    weights = [weight for layer in self.model.layers for weight in layer.weights]
    drawn = [each.sample() if isinstance(each, Anchor) else each for each in weights]
    callback = copy.copy(self)
    callback._model = types.SimpleNamespace(layers=[types.SimpleNamespace(weights=drawn)])
    # An image cannot be empty.
    callback._log_weight_as_image = lambda w, *rest: (
        0 in w.shape or self._log_weight_as_image(w, *rest)
    )
    return stock(callback, epoch)


def _refuse_tables(what: str, stock: _Stock, *arguments: Any) -> Any:
    """These files hold each weight as one plain array. The last argument is the model."""
    for table in (table for table in tables_of(arguments[-1]) if table.config.is_save):
        refuse_plain(what, table.name)
    return stock(*arguments)


def _note_restore(stock: _Stock, self: Any, *arguments: Any, **keywords: Any) -> Any:
    """TensorFlow does not tell an object what else its file holds, or which arrays it has there."""
    with set_to(tf_internals.restoring, self):
        return stock(self, *arguments, **keywords)


def _reduce_empty_loss(
    stock: _Stock, values: Any, sample_weight: Any = None, reduction: Any = "sum_over_batch_size"
) -> Any:
    """Keras's loss of a batch with no samples is NaN."""
    if tuple(values.shape) == (0,) and reduction not in (None, "none"):
        return tf.reduce_sum(values)
    return stock(values, sample_weight, reduction)


def _keep_moments(stock: _Stock, self: Any, inputs: tf.Tensor, mask: Any) -> list[tf.Tensor]:
    """The moments of a batch with no samples are NaN. This uses the moving moments instead."""
    pairs = zip(stock(self, inputs, mask), (self.moving_mean, self.moving_variance), strict=True)
    return [tf.where(tf.size(inputs) > 0, new, tf.cast(old, new.dtype)) for new, old in pairs]


_optimizers, _private = keras.optimizers, keras_internals
# By when they are installed: the owner, the method and its wrapper. Those that `import mxrec`
# installs can start to run before a model has created its first table.
WRAPPERS: dict[str, list[tuple[Any, str, Any]]] = {
    "import": [
        (keras.Model, "fit", _fit),
        (keras.Model, "evaluate", _evaluate),
        (keras.Sequential, "build", _note_missing_input),
        (keras.Sequential, "_maybe_build", _note_first_call),
        (keras.layers.TFSMLayer, "__init__", reloaded.mark_anchors),
        (tf.GradientTape, "__enter__", _note_tape),
        (tf.train.Checkpoint, "read", tensorflow_files.check_models),
    ],
    "table": [
        (_optimizers.Optimizer, "apply", _apply),
        (_optimizers.Optimizer, "add_variable_from_reference", _add_slot),
        (_optimizers.LossScaleOptimizer, "apply", _apply_outer),
        (_optimizers.LossScaleOptimizer, "_stateful_handle_finite_grads", _note_loss_scale),
        (getattr(_optimizers, "MultiOptimizer", None), "apply", _apply_outer),
        (keras.losses.Loss, "__call__", _count_samples),
        (keras.Layer, "__call__", _run_layer),
        (keras.Model, "predict", _run_layer),
        (keras.layers.Normalization, "call", statistics.normalize),
        (tf_internals.Function, "__call__", _call_function),
        (keras.Model, "set_state_tree", _set_state_tree),
        (keras.Layer, "_trackable_children", tensorflow_files.show_all_layers),
        (keras.callbacks.TensorBoard, "_log_weights", _draw_rows),
        (keras.callbacks.TensorBoard, "_log_embeddings", projector.log_embeddings),
        (_private.Functional, "_convert_inputs_to_tensors", input_casts.convert_inputs),
        (_private.saving_lib, "_save_state", keras_files.describe_model),
        (_private.saving_lib, "_load_state", keras_files.check_model),
        (_private.saving_lib, "weight_memory_size", _count_rows),
        (_private.summary_utils, "weight_memory_size", _count_rows),
        (_private.summary_utils, "count_params", _count_rows),
        (
            _private.legacy_h5_format,
            "save_weights_to_hdf5_group",
            functools.partial(_refuse_tables, "A legacy .h5 file"),
        ),
        (
            _private.orbax_checkpoint,
            "_get_state_tree",
            functools.partial(_refuse_tables, "An Orbax checkpoint"),
        ),
        (tf_internals.gradients_util, "_GradientsHelper", _graph_gradients),
        (tf.GradientTape, "gradient", _gradient),
        (tf.RegisterGradient, "__call__", _register_gradient),
        (tf_internals.ConcreteFunction, "_call_flat", _run_function),
        (tf_internals.RestoreCoordinator, "restore_saveables", _note_restore),
        (tf_internals.CheckpointPosition, "_create_serialize_to_tensor_saveable", _note_restore),
    ],
    "join": [
        (_private.loss, "reduce_values", _reduce_empty_loss),
        (keras.layers.BatchNormalization, "_moments", _keep_moments),
    ],
}


def _wrapped(stock: _Stock, wrapper: Callable[..., Any]) -> _Stock:
    # The name of the stock method's module, which this copies, keeps AutoGraph away.
    @functools.wraps(stock)
    def method(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(stock, *arguments, **keywords)

    # Keras reads a layer's arguments by a call that does not look through `wraps`.
    if stock.__name__ == "__init__":
        vars(method)["__signature__"] = inspect.signature(stock)
    return method


@functools.cache
def install(when: str) -> None:
    # Keras 3.15 has no MultiOptimizer. If a later Keras steps in another way, keras_check.py tells.
    for owner, name, wrapper in WRAPPERS[when]:
        if (stock := getattr(owner, name, None)) is not None:
            setattr(owner, name, _wrapped(stock, wrapper))
