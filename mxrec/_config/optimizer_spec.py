"""Maps Keras optimizers to the update rules of cc/core/optimizers/optimizers.h."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import keras

from mxrec._base import arguments
from mxrec.optimizers import RowwiseAdagrad


@dataclasses.dataclass(frozen=True)
class _Kind:
    keras_class: type
    # The optimizer's attributes that the rule reads, and a function that returns the rule's name.
    hyperparameters: tuple[str, ...]
    rule: Callable[[Any], str]


_ADAGRAD = ("initial_accumulator_value", "epsilon")
_ADAM = ("beta_1", "beta_2", "epsilon")
_FTRL = (
    "initial_accumulator_value",
    "learning_rate_power",
    "l1_regularization_strength",
    "l2_regularization_strength",
    "l2_shrinkage_regularization_strength",
    "beta",
)
_KINDS = {
    "sgd": _Kind(
        keras.optimizers.SGD,
        ("momentum", "nesterov"),
        lambda o: "momentum" if o.momentum else "sgd",
    ),
    "adagrad": _Kind(keras.optimizers.Adagrad, _ADAGRAD, lambda _: "adagrad"),
    "adam": _Kind(keras.optimizers.Adam, _ADAM, lambda o: "amsgrad" if o.amsgrad else "adam"),
    "adamw": _Kind(keras.optimizers.AdamW, _ADAM, lambda o: "amsgrad" if o.amsgrad else "adam"),
    "ftrl": _Kind(keras.optimizers.Ftrl, _FTRL, lambda _: "ftrl"),
    "rmsprop": _Kind(
        keras.optimizers.RMSprop,
        ("rho", "momentum", "epsilon"),
        lambda o: "centered_" * bool(o.centered) + "rmsprop" + "_momentum" * bool(o.momentum),
    ),
    "adadelta": _Kind(keras.optimizers.Adadelta, ("rho", "epsilon"), lambda _: "adadelta"),
    "adamax": _Kind(keras.optimizers.Adamax, _ADAM, lambda _: "adamax"),
    "nadam": _Kind(keras.optimizers.Nadam, _ADAM, lambda _: "nadam"),
    "lion": _Kind(keras.optimizers.Lion, ("beta_1", "beta_2"), lambda _: "lion"),
    "rowwise_adagrad": _Kind(RowwiseAdagrad, _ADAGRAD, lambda _: "rowwise_adagrad"),
}

# A subclass that overrides any of these methods may have changed the update rule.
_FORMULA = (
    "update_step",
    "_backend_update_step",
    "_distributed_tf_update_step",
    "_apply_weight_decay",
)

CLIPPING = "clipnorm", "clipvalue", "global_clipnorm"
# Options of every Keras optimizer that a table's own cannot have, each with the error's advice.
_FOR_THE_MODEL = "Set it on the model's optimizer, which the table then follows."
_REFUSED = {
    "use_ema": "A table keeps no moving average; leave it out.",
    "loss_scale_factor": _FOR_THE_MODEL,
    "gradient_accumulation_steps": _FOR_THE_MODEL,
}


@dataclasses.dataclass(frozen=True)
class OptimizerSpec:
    """A table's optimizer. `source` gives the learning rate at each step; the rest is read once.

    If `source` is None, the table follows the model's optimizer. `rule` and `hyperparameters` then
    hold only until its first step.
    """

    source: keras.optimizers.Optimizer | None
    rule: str
    hyperparameters: dict[str, float]  # a kind of clipping that is off is 0

    @property
    def follows(self) -> bool:
        return self.source is None

    def check_unchanged(self, table_name: str) -> None:
        """Raises if a setting of `source` has changed. Call it eagerly: one may be a variable."""
        for name in () if self.follows else self.hyperparameters:
            value = getattr(self.source, name)
            if keras.ops.is_tensor(value):
                value = float(value)
            if float(value or 0) != self.hyperparameters[name]:
                raise ValueError(
                    f"The optimizer of table '{table_name}' has had its `{name}` changed to "
                    f"{value}, but a table follows only the learning rate. Create a layer with "
                    "the new setting, and copy the rows with set_weights()."
                )


def rule_to_follow(optimizer: Any, table_name: str) -> tuple[str, dict[str, Any]]:
    """Returns the rule of a model's optimizer and its settings, any of which may be a variable."""
    kinds = {kind.keras_class: kind for kind in _KINDS.values()}
    own = type(optimizer)
    stock = next((base for base in own.__mro__ if base in kinds), None)
    if stock is None or any(
        name in vars(optimizer) or getattr(own, name, None) is not getattr(stock, name, None)
        for name in _FORMULA
    ):
        raise ValueError(
            f"Table '{table_name}' follows the model's optimizer, but has no rule for "
            f"{own.__name__}. Give the layer an `optimizer` of its own, such as "
            f"optimizer='adam', or train with one of {', '.join(k.__name__ for k in kinds)}."
        )
    settings = {name: getattr(optimizer, name) for name in kinds[stock].hyperparameters}
    settings["weight_decay"] = 0.0 if optimizer.weight_decay is None else optimizer.weight_decay
    return kinds[stock].rule(optimizer), settings


def parse(optimizer: Any) -> OptimizerSpec:
    if optimizer is None:
        return OptimizerSpec(None, "sgd", dict.fromkeys(("weight_decay", *CLIPPING), 0.0))
    if isinstance(optimizer, dict):
        optimizer = keras.saving.deserialize_keras_object(optimizer)
    elif isinstance(optimizer, str) and optimizer.lower() in _KINDS:
        # The name is fixed because TensorFlow never frees the kernels of each new variable name.
        optimizer = _KINDS[optimizer.lower()].keras_class(name=optimizer.lower())
    # A subclass may have changed the formula, so only the classes themselves match.
    kind = next((kind for kind in _KINDS.values() if type(optimizer) is kind.keras_class), None)
    if kind is None:
        classes = ", ".join(kind.keras_class.__name__ for kind in _KINDS.values())
        raise ValueError(
            f"`optimizer` must be None, one of {list(_KINDS)}, or an object of one of these "
            f"classes: {classes}. Received: optimizer={optimizer!r}"
        )
    for option, way_out in _REFUSED.items():
        if value := getattr(optimizer, option):
            raise ValueError(f"A table's optimizer cannot honour {option}={value}. {way_out}")
    values = {name: float(getattr(optimizer, name)) for name in kind.hyperparameters}
    values["weight_decay"] = float(optimizer.weight_decay or 0)
    for name in CLIPPING:
        limit = getattr(optimizer, name)
        limit = float(limit) if keras.ops.is_tensor(limit) else limit
        values[name] = arguments.float32(name, arguments.finite_number(name, limit or 0, low=0))
    for name, value in values.items():
        if not math.isfinite(value):
            raise ValueError(f"The optimizer's `{name}` must be finite. Received: {name}={value}")
    return OptimizerSpec(optimizer, kind.rule(optimizer), values)
