"""Maps Keras's regularizers and constraints to the settings of cc/core/optimizers."""

import dataclasses
from typing import Any

import keras
import numpy as np
from keras import constraints, regularizers

from mxrec._base import arguments


@dataclasses.dataclass(frozen=True)
class Spec:
    config: dict[str, Any] | None = None  # the Keras object, serialised
    settings: dict[str, float] = dataclasses.field(default_factory=dict)


def parse_regularizer(argument: str, given: Any) -> Spec:
    if given is None:
        return Spec()
    kinds = regularizers.L1, regularizers.L2, regularizers.L1L2
    way_out = (
        "A table's step computes their gradients itself. Others can be its activity_regularizer."
    )
    regularizer = _one_of(argument, given, regularizers, kinds, way_out)
    settings = {
        name: arguments.float32(name, float(getattr(regularizer, name, 0))) for name in ("l1", "l2")
    }
    return Spec(regularizers.serialize(regularizer), settings)


def parse_constraint(argument: str, given: Any) -> Spec:
    if given is None:
        return Spec()
    kinds = constraints.NonNeg, constraints.MaxNorm, constraints.MinMaxNorm, constraints.UnitNorm
    way_out = "A table's step applies them itself. Others can be applied to the layer's output."
    constraint = _one_of(argument, given, constraints, kinds, way_out)
    config = constraints.serialize(constraint)
    if isinstance(constraint, constraints.NonNeg):
        return Spec(config, {"non_negative": 1})
    name = type(constraint).__name__
    if np.ravel(constraint.axis).tolist() not in ([1], [-1]):
        raise ValueError(
            f"`embeddings_constraint` is {name} with axis={constraint.axis}, which spans the "
            f"rows of a table. To constrain each row, use keras.constraints.{name}(axis=1)."
        )
    is_unit = isinstance(constraint, constraints.UnitNorm)
    low, high, rate = (
        arguments.finite_number(f"{name}.{field}", getattr(constraint, field, absent), low=0)
        for field, absent in [("min_value", float(is_unit)), ("max_value", 1), ("rate", 1)]
    )
    if low > high or rate > 1:
        raise ValueError(
            "`embeddings_constraint` needs min_value <= max_value and a rate of at most 1. "
            f"Received: {name} with {constraint.get_config()}"
        )
    norms = {"min_norm": low, "max_norm": high, "norm_rate": rate}
    return Spec(config, {"bounds_norm": 1, **norms, "norm_epsilon": keras.config.epsilon()})


def _one_of(argument: str, given: Any, module: Any, kinds: tuple[type, ...], way_out: str) -> Any:
    shown = (
        repr(given)
        if isinstance(given, str | dict)
        else getattr(given, "__name__", type(given).__name__)
    )
    refusal = ValueError(
        f"`{argument}` must be one of Keras's {', '.join(kind.__name__ for kind in kinds)}, by "
        f"name or object. Received: {shown}. {way_out}"
    )
    try:
        found = module.get(given)
    except (ValueError, TypeError) as error:
        raise refusal from error
    # A subclass may have changed the formula.
    if type(found) not in kinds:
        raise refusal
    return found
