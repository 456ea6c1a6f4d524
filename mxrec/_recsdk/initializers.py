"""Turns RecSDK's `emb_initializer` and `init_param` into one Keras initializer."""

import numbers
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from keras import initializers

from mxrec._config import initializer_spec

_V1 = tf.compat.v1
_MAX_INIT_PARAM = 10


def _uniform(given: Any) -> initializers.Initializer:
    high = 1.0 if given.maxval is None else given.maxval
    return initializers.RandomUniform(given.minval, high, given.seed)


def _normal(given: Any) -> initializers.Initializer:
    return initializers.RandomNormal(given.mean, given.stddev, given.seed)


# A subclass may have changed the formula, so only the classes themselves match.
_OF_TENSORFLOW: dict[type, Callable[[Any], initializers.Initializer]] = {
    _V1.zeros_initializer: lambda _: initializers.Zeros(),
    tf.zeros_initializer: lambda _: initializers.Zeros(),
    _V1.ones_initializer: lambda _: initializers.Ones(),
    tf.ones_initializer: lambda _: initializers.Ones(),
    _V1.constant_initializer: lambda given: initializers.Constant(given.value),
    tf.constant_initializer: lambda given: initializers.Constant(given.value),
    _V1.random_uniform_initializer: _uniform,
    tf.random_uniform_initializer: _uniform,
    _V1.random_normal_initializer: _normal,
    tf.random_normal_initializer: _normal,
    _V1.truncated_normal_initializer: lambda given: initializers.TruncatedNormal(
        given.mean, given.stddev, given.seed
    ),
}
# Glorot's, He's and LeCun's initializers inherit these.
_VARIANCE_SCALING = _V1.variance_scaling_initializer.__call__, initializers.VarianceScaling.__call__


def as_keras(given: Any, init_param: Any, shape: Callable[[], tuple[int, int] | None]) -> Any:
    """Returns the Keras initializer that equals `given` times `init_param`.

    `shape` returns the shape of the matrix that RecSDK would fill, or None if there is none.
    """
    is_number = isinstance(init_param, numbers.Real) and not isinstance(init_param, bool)
    if not (is_number and abs(init_param) <= _MAX_INIT_PARAM):
        raise ValueError(
            f"`init_param` must be a number from {-_MAX_INIT_PARAM} to {_MAX_INIT_PARAM}. "
            f"Received: init_param={init_param!r}"
        )
    refusal = ValueError(
        "`emb_initializer` must be zeros, ones, a scalar constant, uniform, normal, truncated "
        "normal or variance scaling, of Keras or TensorFlow, with finite parameters. Received: "
        f"emb_initializer={given!r}. To start from given rows, call table.assign(keys, values)."
    )
    try:
        initializer = initializers.get(given)
    except ValueError as error:
        raise refusal from error
    if type(initializer) in _OF_TENSORFLOW:
        initializer = _OF_TENSORFLOW[type(initializer)](initializer)
    elif type(initializer).__call__ in _VARIANCE_SCALING:
        initializer = _without_shape(initializer, shape())
    try:
        spec = initializer_spec.parse("emb_initializer", initializer)
    except ValueError:
        raise refusal from None
    return initializer if init_param == 1 else _times(spec, float(init_param))


def _without_shape(given: Any, shape: tuple[int, int] | None) -> initializers.Initializer:
    """Returns the plain initializer that a variance scaling equals for a matrix of this shape."""
    if shape is None:
        raise ValueError(
            f"emb_initializer={type(given).__name__} scales by the shape of a fixed matrix, which "
            "only a table of `device_vocabulary_size` has, with no host tier and no "
            "use_dynamic_expansion. Give the deviation yourself, as in "
            "tf.compat.v1.truncated_normal_initializer(stddev=0.05)."
        )
    return initializer_spec.without_shape(given, *shape)


def _times(spec: initializer_spec.InitializerSpec, factor: float) -> initializers.Initializer:
    """Scales an initializer. A negative factor gives a negative scale, which mirrors each value."""
    offset, scale = factor * spec.offset, factor * spec.scale
    if spec.kind == "constant":
        return initializers.Constant(offset)
    if spec.kind == "uniform":
        return initializers.RandomUniform(offset, offset + scale, spec.seed)
    normal = initializers.RandomNormal if spec.kind == "normal" else initializers.TruncatedNormal
    return normal(offset, scale, spec.seed)
