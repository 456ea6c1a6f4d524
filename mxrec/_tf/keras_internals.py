"""Every use of Keras's private names and undocumented behaviour, except in an optimizer's step.

None of these has a public equivalent.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.callbacks import orbax_checkpoint as orbax_checkpoint
from keras.src.legacy.saving import legacy_h5_format as legacy_h5_format
from keras.src.losses import loss as loss
from keras.src.models.functional import Functional as Functional
from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.saving import saving_lib as saving_lib
from keras.src.utils import naming
from keras.src.utils import summary_utils as summary_utils

from mxrec._base import stack

# Creates a slot without placing it beside its variable, as the TensorFlow backend's method would.
add_slot_anywhere = BaseOptimizer.add_variable_from_reference


def is_symbolic() -> bool:
    """Returns whether Keras is tracing a layer only to learn its output shapes."""
    return in_symbolic_scope()


def stateless_scope() -> keras.StatelessScope | None:
    return global_state.get_global_attribute("stateless_scope")


def is_tracing_spare_signature() -> bool:
    """Returns whether Keras is tracing the default signature for an export that has others.

    Keras traces it for every model, and guesses that a subclassed model takes floats.
    """
    modules, functions = zip(*stack.callers(), strict=True)
    is_default = "keras.src.backend.tensorflow.layer" in modules
    return is_default and "find_function_to_export" not in functions


def has_input_layer(model: keras.Sequential) -> bool:
    return any(isinstance(layer, keras.layers.InputLayer) for layer in model._layers[:1])


def is_model_input(tensor: keras.KerasTensor) -> bool:
    history = getattr(tensor, "_keras_history", None)
    return history is None or isinstance(history.operation, keras.layers.InputLayer)


def calls_in(model: Functional) -> list[Any]:
    """Returns the nodes of the model's graph, each after the nodes that it reads."""
    return [
        node for _, nodes in sorted(model._nodes_by_depth.items(), reverse=True) for node in nodes
    ]


def graph_of(layer: Any) -> Functional | None:
    """Returns the graph of a functional or a built Sequential model, and otherwise None."""
    graph = layer._functional if isinstance(layer, keras.Sequential) else layer
    return graph if isinstance(graph, Functional) else None


def operation_of(tensor: keras.KerasTensor) -> Any:
    return tensor._keras_history.operation


def is_stand_in(layer: Any) -> bool:
    """Returns whether this is an input layer that Keras has named after a tensor."""
    return bool(re.fullmatch(r"keras_tensor(_\d+)?(CLONE|_clone)*", layer.name))


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def own_variables(layer: keras.Layer) -> list[keras.Variable]:
    """Returns a layer's variables without its sublayers', in the order of Keras's files."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def user_attributes(layer: keras.Layer) -> dict[str, Any]:
    """Returns the attributes of a user's subclass, which may hold layers or variables.

    Functional and Sequential models give none, since their graph lists their layers.
    """
    if type(layer).__module__.startswith(("keras.", "mxrec.")) or isinstance(
        layer, Functional | keras.Sequential
    ):
        return {}
    lists = "_layers", "_metrics", "_trainable_variables", "_non_trainable_variables"
    return {
        name: value
        for name, value in vars(layer).items()
        if name not in lists and not name.startswith("_self_")
    }


def first_word_number(lookup: keras.Layer) -> int:
    return lookup._token_start_index()


def training_of_call() -> bool | None:
    """Returns the `training` argument of the layer call that is under way, or None."""
    context = global_state.get_global_attribute("current_call_ctx")
    return None if context is None else context.get_value("training")


def outermost_layer() -> keras.Layer | None:
    """Returns the layer or model whose call, which is under way, has led to all others."""
    context = global_state.get_global_attribute("current_call_ctx")
    return None if context is None else context.entry_layer


def is_cast(operation: Any) -> bool:
    """Returns whether this is the operation that `keras.ops.cast` puts into a model."""
    return type(operation).__name__ == "Cast"


def is_cast_to(tensor: keras.KerasTensor) -> bool:
    """Returns whether a model casts the values of this input to the input's type."""
    return not hasattr(tensor, "_mxrec_uncast")


def declare_without_cast(model: keras.Sequential, dtype: str | None) -> None:
    """Stops a model from casting its input, and sets the input's type unless `dtype` is None."""
    layer = model._layers[0]
    layer._dtype = layer.output._dtype = dtype or layer.dtype
    layer.output._mxrec_uncast = True
    model.autocast = False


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
    """Returns a Keras variable's storage. Under mixed precision `value` is a full, cast copy."""
    with _without_keras_scope("autocast_scope"):
        return variable.value


def excludes_from_weight_decay(
    optimizer: keras.optimizers.Optimizer, variable: Any, names: Sequence[str]
) -> bool:
    """Returns whether `exclude_from_weight_decay` matches the variable or one of `names`."""
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    listed = optimizer._var_key(variable) in getattr(optimizer, "_exclude_from_weight_decay", ())
    return listed or (pattern is not None and any(map(pattern.search, names)))


def learning_rate_source(optimizer: keras.optimizers.Optimizer) -> Any:
    """Returns the variable, schedule or callable behind an optimizer's `learning_rate`."""
    return optimizer._learning_rate


def variables_trained_by(optimizer: Any) -> list[Any]:
    """Returns the variables that the optimizer was built for, in the order of their slots."""
    return list(optimizer._trainable_variables)


def slot_owners(optimizer: Any) -> dict[int, Any]:
    """Maps the `id` of each slot to the variable that it belongs to.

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


def is_accumulating(optimizer: Any) -> bool:
    """Returns whether the optimizer, which may be None, has accumulated unapplied gradients."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    steps = getattr(inner, "gradient_accumulation_steps", None)
    return bool(steps and int(inner._iterations.numpy()) % steps)


def drop_accumulation(optimizer: Any) -> None:
    """Takes the optimizer back to the start of its unfinished accumulation."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    for total in inner._accumulated_gradients:
        total.assign(tf.zeros_like(total.value))
    inner._iterations.assign_sub(inner._iterations.value % inner.gradient_accumulation_steps)


def is_automatic(name: str, kind: type) -> bool:
    """Returns whether Keras made the name from the class. Its number differs between builds."""
    stem = re.sub(r"_\d+$", "", name)
    return stem.replace("_", "") == re.sub(r"[\W_]", "", kind.__name__).lower()


def automatic_stem(kind: type) -> str:
    return naming.to_snake_case(kind.__name__)


def forgo_rematerialization(layer: keras.Layer) -> None:
    """Exempts a layer from a RematScope.

    A lookup keeps little for its gradient, and Keras could not recompute it.
    """
    layer._remat_mode = None


def layers_of(model: keras.Layer, kind: type | tuple[type, ...]) -> list[Any]:
    return [layer for layer in model._flatten_layers() if isinstance(layer, kind)]


def refresh_constants(model: keras.Layer) -> None:
    """Updates the copies that Normalization layers keep of their variables, for eager calls."""
    for layer in layers_of(model, keras.layers.Normalization):
        layer.finalize_state()


def reading_variables(layer: keras.layers.Normalization) -> keras.layers.Normalization:
    """Returns a copy whose statistics are read from its variables in the graph being traced."""
    other = object.__new__(type(layer))
    vars(other).update(vars(layer))
    other.finalize_state()
    return other


def serialize_as_shared(part: Any) -> dict[str, Any]:
    """Returns a config that loads as one object, however many parts of a model refer to it."""
    # Keras marks an object as shared from its second serialisation on.
    keras.saving.serialize_keras_object(part)
    return keras.saving.serialize_keras_object(part)


def h5_group(store: Any) -> Any:
    """Returns the HDF5 group behind the store of `save_own_variables` or a load, if it has one."""
    group = getattr(store, "_h5_entry_group", None)
    return group if hasattr(group, "attrs") else None


def is_sharded(store: Any) -> bool:
    """Returns whether Keras spreads this store over several files, and must see every write."""
    return hasattr(store, "max_shard_size")


def optimizers_inside(optimizer: Any) -> list[Any]:
    """Returns the optimizers that a LossScaleOptimizer or a MultiOptimizer passes gradients to."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return [optimizer.inner_optimizer]
    return list(getattr(optimizer, "_inner_optimizers", ()))
