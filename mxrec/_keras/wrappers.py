"""The methods of Keras and TensorFlow that mxrec wraps, each with its reason.

The first table installs most of them. They pass a call that involves no table straight through.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from mxrec._comm.world import current_world
from mxrec._keras import input_casts
from mxrec._keras.anchor import Anchor, table_of, tables_of
from mxrec._keras.matching import keras_files, reloaded, tensorflow_files
from mxrec._keras.training import (
    averaging,
    fit_call,
    interrupts,
    keras_step,
    shares,
    stepping,
    tickets,
)
from mxrec._tf import custom_gradients, keras_internals
from mxrec._tf.autograph import do_not_convert

_Method = Callable[..., Any]


def _pairs(optimizer: Any, grads: Any, variables: Any) -> list[tuple[Any, Any]] | None:
    """None unless a table has a gradient. Keras reports any fault in the arguments."""
    if variables is None:
        variables = keras_internals.variables_trained_by(optimizer)
    pairs = list(zip(grads, variables, strict=False))
    has_ticket = any(g is not None and table_of(variable) is not None for g, variable in pairs)
    return pairs if has_ticket and len(grads) == len(variables) else None


def _steps_tables(stock: _Method) -> _Method:
    """Keras would only overwrite an anchor with its gradient. This steps the anchor's table."""

    @do_not_convert
    def apply(self: Any, grads: Any, trainable_variables: Any = None) -> Any:
        variables = None if trainable_variables is None else list(trainable_variables)
        if (pairs := _pairs(self, grads, variables)) is None:
            return stock(self, grads, variables)
        with interrupts.deferred():
            return stepping.step(self, pairs, functools.partial(stock, self))

    return apply


def _passes_tickets_on(stock: _Method) -> _Method:
    """An optimizer that holds others reads each gradient, which would compute a ticket's norm."""

    @do_not_convert
    def apply(self: Any, grads: Any, trainable_variables: Any = None) -> Any:
        if not (pairs := _pairs(self, grads, trainable_variables)):
            return stock(self, grads, trainable_variables)
        # It may skip a step, or keep the dense weights from the tables' own check.
        if current_world() is not None:
            averaging.require_averaging()
        variables = [variable for _, variable in pairs]
        grads = tickets.passed_on(grads, variables, keras_step.holds_own_apply(self))
        with interrupts.deferred():
            return stock(self, grads, trainable_variables)

    return apply


def _notes_loss_scale(stock: _Method) -> _Method:
    """A loss scale leaves tickets scaled, so the optimizer inside it must know the scale.

    This method is private, but under a strategy the public `apply` runs in another thread.
    """

    def handle(self: Any, *arguments: Any, **keywords: Any) -> Any:
        with keras_step.scaled_by(self):
            return stock(self, *arguments, **keywords)

    return handle


def _gives_norms(stock: _Method) -> _Method:
    """Code that clips gradients by a norm must see that of the rows' gradient.

    And a table must not go on holding a gradient that the tape computed and nobody asked for.
    """

    def gradient(self: Any, target: Any, sources: Any, *arguments: Any, **keywords: Any) -> Any:
        found = tickets.only_those_asked_for(
            lambda asked: stock(self, target, asked, *arguments, **keywords),
            sources,
            self.watched_variables(),
        )
        return tickets.with_norms(found, sources)

    return gradient


def _gives_norms_in_graphs(stock: _Method) -> _Method:
    """The same for `tf.gradients`."""

    def gradients(ys: Any, xs: Any, *arguments: Any, **keywords: Any) -> Any:
        return tickets.with_norms(stock(ys, xs, *arguments, **keywords), xs)

    return gradients


def _sets_optimizer_state(stock: _Method) -> _Method:
    """A tree that has the optimizer's slots also brings the state of the tables that follow it."""

    def set_state_tree(self: Any, state_tree: Mapping[str, Any]) -> None:
        stock(self, state_tree)
        if "optimizer_variables" not in state_tree:
            return
        for anchor in self.trainable_variables:
            if isinstance(anchor, Anchor) and anchor._table._config.optimizer.follows:
                value = state_tree.get("trainable_variables", {})
                for name in anchor.path.split("/"):
                    value = value.get(name, {})
                if not isinstance(value, Mapping):
                    anchor._set(value, with_optimizer=True)

    return set_state_tree


def _checks_casts(stock: _Method) -> _Method:
    """A functional model casts each input to its `Input`'s type, before any table sees it."""

    def convert(self: Any, flat_inputs: list[Any]) -> Any:
        return stock(self, input_casts.checked(self, flat_inputs))

    return convert


def _lets_graphs_go(stock: _Method) -> _Method:
    """TensorFlow keeps each traced `tf.custom_gradient` for ever, with the tables in its graph."""

    def register(self: Any, gradient: _Method) -> _Method:
        is_custom = self._op_type.startswith("CustomGradient-")
        stock(self, custom_gradients.entry_for(gradient) if is_custom else gradient)
        return gradient

    return register


def _counts_samples(stock: _Method) -> _Method:
    """Under mpirun, a rank's gradient counts by the samples that its loss is the mean of."""

    def call(self: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        shares.note_loss(self, y_pred, sample_weight)
        return stock(self, y_true, y_pred, sample_weight)

    return call


def _joins_metrics(stock: _Method, needs_all_ranks: Callable[[Any], Any]) -> _Method:
    signature = inspect.signature(stock)

    def run(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if not needs_all_ranks(self):
            return stock(self, *arguments, **keywords)
        call = signature.bind(self, *arguments, **keywords)
        call.arguments["callbacks"] = fit_call.with_distributed(call.arguments.get("callbacks"))
        return stock(*call.args, **call.kwargs)

    return run


def _is_sharded(model: Any) -> bool:
    return any(table._shards > 1 for table in tables_of(model))


def _evaluates_together(stock: _Method) -> _Method:
    """Under mpirun, each rank would report the metrics of its own samples."""
    return _joins_metrics(stock, _is_sharded)


def _ends_fit(stock: _Method) -> _Method:
    """The same, and no callback is told that the others have ended, or that `fit` has raised."""
    joined = _joins_metrics(
        stock,
        lambda model: (
            _is_sharded(model) or averaging.averaging_of(getattr(model, "optimizer", None))
        ),
    )

    def fit(self: Any, *arguments: Any, **keywords: Any) -> Any:
        with fit_call.scope():
            return joined(self, *arguments, **keywords)

    return fit


# These may be called before a model has created its first table.
AT_IMPORT = (
    (keras.Model, "fit", _ends_fit),
    (keras.Model, "evaluate", _evaluates_together),
    (tf.train.Checkpoint, "read", tensorflow_files.checks_models),
    (keras.layers.TFSMLayer, "__init__", reloaded.marks_anchors),
)
WRAPPERS = (
    (keras.optimizers.Optimizer, "apply", _steps_tables),
    (keras.optimizers.LossScaleOptimizer, "apply", _passes_tickets_on),
    (getattr(keras.optimizers, "MultiOptimizer", None), "apply", _passes_tickets_on),
    (keras.optimizers.LossScaleOptimizer, "_stateful_handle_finite_grads", _notes_loss_scale),
    (keras.losses.Loss, "__call__", _counts_samples),
    (tf.GradientTape, "gradient", _gives_norms),
    (tf, "gradients", _gives_norms_in_graphs),
    (keras.Model, "set_state_tree", _sets_optimizer_state),
    (keras_internals.Functional, "_convert_inputs_to_tensors", _checks_casts),
    (tf.RegisterGradient, "__call__", _lets_graphs_go),
    (keras_internals.saving_lib, "_save_state", keras_files.describes_model),
    (keras_internals.saving_lib, "_load_state", keras_files.checks_model),
    (keras.Layer, "_trackable_children", tensorflow_files.shows_all_layers),
)


@functools.cache
def install(wrappers: tuple[tuple[Any, str, Callable[[_Method], _Method]], ...] = WRAPPERS) -> None:
    # Keras 3.15 has no MultiOptimizer. If a later one lacks anything else, keras_check.py tells.
    for owner, name, wrap in wrappers:
        if (stock := getattr(owner, name, None)) is not None:
            # The module's name, which this copies, also keeps AutoGraph away from the wrapper.
            setattr(owner, name, functools.wraps(stock)(wrap(stock)))
