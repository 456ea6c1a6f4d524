"""The functions that an export serves, each with the specs of its inputs."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from mxrec._bags import kernels
from mxrec._base.runtime import set_to

BATCHABLE = "_batchable"

# An endpoint cannot have these names: they are attributes of a loaded SavedModel, or signatures.
_TAKEN = "serving_default", "signatures", "weights", "resources", "graph_debug_info"


@dataclasses.dataclass(frozen=True)
class Endpoint:
    function: Callable[..., Any]
    specs: list[Any]
    names: list[str | None]  # of each input, in the order of tf.nest.flatten

    @classmethod
    def of(cls, function: Any, signature: Any, argument: str) -> "Endpoint":
        given = _inputs(function, signature, argument)
        specs = keras.tree.map_structure(_spec, given)
        return cls(function, specs, list(map(_name, tf.nest.flatten(given))))

    def traced_on(self, exported: kernels.Kernels) -> Any:
        """Returns a tf.function whose lookups use these kernels."""
        mode = {"training": False} if isinstance(self.function, keras.Layer) else {}

        @tf.function(input_signature=self.specs)
        def serve(*inputs: Any) -> Any:
            with set_to(kernels.current, exported):
                return self.function(*inputs, **mode)

        return serve


def parse(model: keras.Model, input_signature: Any, others: Any) -> dict[str, Endpoint]:
    """Returns the endpoints by name, starting with `serve`, which calls the model itself.

    If there are `others`, `serve` is left out when the model's inputs are not known.
    """
    others = {} if others is None else others
    if not isinstance(others, Mapping):
        raise TypeError(f"`endpoints` must be a dict of names and models. Received: {others!r}")
    endpoints = {}
    if input_signature is not None or _declared(model) or not others:
        endpoints["serve"] = Endpoint.of(model, input_signature, "`input_signature`")
    for name, given in others.items():
        is_name = isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)
        if (
            not is_name
            or name.endswith(BATCHABLE)
            or name in (*_TAKEN, *endpoints, *dir(tf.Module))
        ):
            raise ValueError(
                f"An endpoint cannot be called {name!r}. Use letters, digits and underscores, "
                f"no ending of {BATCHABLE}, no attribute of tf.Module, and none of "
                f"{['serve', *_TAKEN]}."
            )
        endpoints[name] = _endpoint(name, given)
    return endpoints


def _endpoint(name: str, given: Any) -> Endpoint:
    function, signature = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
    if isinstance(function, tf.types.experimental.PolymorphicFunction):
        signature = function.input_signature if signature is None else signature
        function = function.python_function
    if not callable(function):
        raise TypeError(
            f"The endpoint '{name}' must be a model, a tf.function, or a pair of a function and "
            f"its input signature. Received: {given!r}"
        )
    return Endpoint.of(function, signature, f"endpoints={{'{name}': (it, signature)}}")


def _declared(model: Any) -> list[Any]:
    inputs = getattr(model, "inputs", None) if isinstance(model, keras.Model) else None
    return [inputs[0] if isinstance(model, keras.Sequential) else model.input] if inputs else []


def _inputs(model: Any, given: Any, argument: str) -> list[Any]:
    if given is None and not (given := _declared(model)):
        name = getattr(model, "name", getattr(model, "__name__", model))
        raise ValueError(
            f"'{name}' does not declare its inputs. Pass {argument}, with specs such as "
            "[tf.TensorSpec([None], tf.int64)]."
        )
    return list(given) if isinstance(given, Sequence) else [given]


def _spec(given: Any) -> tf.TypeSpec:
    if isinstance(given, tf.TypeSpec):
        return given
    if not isinstance(given, keras.KerasTensor | keras.InputSpec) or given.dtype is None:
        raise TypeError(
            "`input_signature` must hold TensorFlow specs, Keras tensors, or keras.InputSpec "
            f"objects with a dtype. Received: {given!r}"
        )
    if getattr(given, "ragged", False):
        return tf.RaggedTensorSpec(
            given.shape, given.dtype, given.ragged_rank, given.row_splits_dtype or tf.int64
        )
    if getattr(given, "sparse", False):
        return tf.SparseTensorSpec(given.shape, given.dtype)
    return tf.TensorSpec(given.shape, given.dtype, given.name)


def _name(given: Any) -> str | None:
    """A ragged or sparse input keeps its name only if the user chose it."""
    is_composite = getattr(given, "ragged", False) or getattr(given, "sparse", False)
    name = getattr(given, "name", None)
    return (
        None
        if is_composite and re.fullmatch(r"(keras_tensor|input_layer)(_\d+)?", name or "")
        else name
    )
