"""Maps Keras initializers to those of cc/core/table/initializer.h."""

import dataclasses
import math
from typing import Any

import keras
import numpy as np
from keras import initializers

# The standard deviation of a standard normal distribution that is truncated at -2 and 2.
_TRUNCATED_DEVIATION = 0.87962566103423978
_EXAMPLE_ROWS = 100_000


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


def without_shape(scaling: Any, rows: int, dim: int) -> initializers.Initializer:
    """Returns the plain initializer that a variance scaling equals for a matrix of this shape."""
    fan = {"fan_in": rows, "fan_out": dim, "fan_avg": (rows + dim) / 2}[scaling.mode]
    deviation, seed = math.sqrt(scaling.scale / fan), scaling.get_config()["seed"]
    if scaling.distribution == "uniform":
        limit = math.sqrt(3) * deviation
        return initializers.RandomUniform(-limit, limit, seed)
    if scaling.distribution == "untruncated_normal":
        return initializers.RandomNormal(0.0, deviation, seed)
    return initializers.TruncatedNormal(0.0, deviation / _TRUNCATED_DEVIATION, seed)


def for_matrix(given: Any, rows: int | None, dim: int) -> Any:
    """Replaces Glorot's, He's or LeCun's initializer by a plain one, and returns any other."""
    try:
        scaling = initializers.get(given)
    except ValueError:
        return given  # `parse` says what is wrong with it.
    if type(scaling).__call__ is not initializers.VarianceScaling.__call__:
        return given
    plain = without_shape(scaling, rows or _EXAMPLE_ROWS, dim)
    if rows or scaling.mode == "fan_out":
        return plain
    numbers = ", ".join(f"{k}={x:.3g}" for k, x in plain.get_config().items() if k != "seed")
    fan = "N" if scaling.mode == "fan_in" else f"N + {dim}"
    raise ValueError(
        f"`embeddings_initializer` is {type(scaling).__name__}, which scales by a matrix's N rows, "
        f"and this table has no size. For {_EXAMPLE_ROWS:,} rows it equals "
        f"keras.initializers.{type(plain).__name__}({numbers}), and its width goes as "
        f"1 / sqrt({fan}). Pass that, or give the table a `device_vocabulary_size`."
    )


def parse(name: str, given: Any) -> InitializerSpec:
    refusal = ValueError(
        f"`{name}` must be zeros, ones, a scalar constant, uniform, normal, truncated_normal or "
        "variance scaling, by Keras name or object, with finite parameters: a table makes each row "
        f"by itself. Received: {name}={given!r}. To start from "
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
