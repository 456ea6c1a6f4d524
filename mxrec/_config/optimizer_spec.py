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
    # The attributes that the rule reads, and the rule's name.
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

CLIPPING = "clipnorm", "clipvalue", "global_clipnorm"
# Options of every Keras optimizer that a table cannot honour, each with the way out.
_FOR_THE_MODEL = "Set it on the model's optimizer, which the table then follows."
_REFUSED = {
    "use_ema": "A table keeps no moving average; leave it out.",
    "loss_scale_factor": _FOR_THE_MODEL,
    "gradient_accumulation_steps": _FOR_THE_MODEL,
}


@dataclasses.dataclass(frozen=True)
class OptimizerSpec:
    """`source` gives the learning rate at each step; everything else is read from it once."""

    source: keras.optimizers.Optimizer
    rule: str
    hyperparameters: dict[str, float]  # a kind of clipping that is off is 0

    def check_unchanged(self, table_name: str) -> None:
        """Call it eagerly: a setting may be a variable."""
        for name in self.hyperparameters:
            value = getattr(self.source, name)
            if keras.ops.is_tensor(value):
                value = float(value)
            if float(value or 0) != self.hyperparameters[name]:
                raise ValueError(
                    f"The optimizer of table '{table_name}' has had its `{name}` changed to "
                    f"{value}, but a table follows only the learning rate. Create a layer with "
                    "the new setting, and copy the rows with set_weights()."
                )


def parse(optimizer: Any) -> OptimizerSpec:
    if isinstance(optimizer, dict):
        optimizer = keras.saving.deserialize_keras_object(optimizer)
    elif isinstance(optimizer, str) and optimizer.lower() in _KINDS:
        # With a numbered name, each would leave TensorFlow with kernels that it never frees.
        optimizer = _KINDS[optimizer.lower()].keras_class(name=optimizer.lower())
    # A subclass may have changed the formula, so only the classes themselves match.
    kind = next((kind for kind in _KINDS.values() if type(optimizer) is kind.keras_class), None)
    if kind is None:
        classes = ", ".join(kind.keras_class.__name__ for kind in _KINDS.values())
        raise ValueError(
            f"`optimizer` must be one of {list(_KINDS)}, or an object of one of these classes: "
            f"{classes}. Received: optimizer={optimizer!r}"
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
