"""Maps Keras initializers to those of cc/core/table/initializer.h."""

import dataclasses
from typing import Any

import keras
import numpy as np
from keras import initializers


@dataclasses.dataclass(frozen=True)
class InitializerSpec:
    """Values are `offset + scale * x`, with x drawn from the standard form of `kind`."""

    kind: str
    offset: float
    scale: float
    seed: Any  # the seed of the Keras initializer
    config: dict[str, Any]  # the Keras object, serialised without its seed

    @property
    def reach(self) -> float:
        """An upper bound on the magnitude of the initial values."""
        ends = {"uniform": (0, 1), "truncated_normal": (-2, 2)}.get(self.kind, (-6, 6))
        return max(abs(self.offset + self.scale * x) for x in ends)


def _standard_form(initializer: Any) -> tuple[str, Any, Any] | None:
    forms = {
        initializers.Zeros: lambda _: ("constant", 0, 0),
        initializers.Ones: lambda _: ("constant", 1, 0),
        initializers.Constant: lambda i: ("constant", i.value, 0),
        initializers.RandomUniform: lambda i: ("uniform", i.minval, i.maxval - i.minval),
        initializers.RandomNormal: lambda i: ("normal", i.mean, i.stddev),
        initializers.TruncatedNormal: lambda i: ("truncated_normal", i.mean, i.stddev),
    }
    form = forms.get(type(initializer))
    return None if form is None else form(initializer)


def parse(name: str, given: Any) -> InitializerSpec:
    refusal = ValueError(
        f"`{name}` must be zeros, ones, a scalar constant, uniform, normal or "
        "truncated_normal, by Keras name or object, with finite parameters: a table has no fixed "
        f"shape for others to use. Received: {name}={given!r}. To start from "
        "given rows, call layer.table.assign(keys, values)."
    )
    try:
        initializer = initializers.get(given)
    except ValueError as error:
        raise refusal from error
    form = _standard_form(initializer)
    if form is None or not all(np.ndim(x) == 0 and np.isfinite(np.float32(x)) for x in form[1:]):
        raise refusal
    config = keras.saving.serialize_keras_object(initializer)
    seed = None
    if "seed" in config["config"]:
        seed = config["config"]["seed"]
        config = {**config, "config": {**config["config"], "seed": None}}
    return InitializerSpec(form[0], float(form[1]), float(form[2]), seed, config)
