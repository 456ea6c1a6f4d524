"""A typed `do_not_convert`. With TensorFlow's own, mypy treats the decorated function as Any."""

from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

_Function = TypeVar("_Function", bound=Callable[..., Any])


def do_not_convert(function: _Function) -> _Function:
    return tf.autograph.experimental.do_not_convert(function)
