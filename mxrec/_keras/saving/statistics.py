"""Keeps a restore from leaving old statistics in a traced `Normalization` layer.

The layer computes with copies of its variables, which a trace turns into constants. A trace of a
model that has a table reads the variables instead. Any other trace is noted, and while it lives a
restore refuses to change the statistics.
"""

import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mxrec._bags import kernels
from mxrec._keras.anchor import tables_of
from mxrec._tf import keras_internals, tf_internals

_traces: weakref.WeakKeyDictionary[keras.Layer, weakref.WeakSet[Any]] = weakref.WeakKeyDictionary()


def normalize(stock: Callable[..., Any], self: Any, *arguments: Any, **keywords: Any) -> Any:
    """A traced function would hold the statistics as constants, and keep them after a restore."""
    if (graph := tf_internals.current_function()) is None or keras_internals.is_symbolic():
        return stock(self, *arguments, **keywords)
    if kernels.is_exporting() or tables_of(keras_internals.outermost_layer() or self):
        return stock(keras_internals.reading_variables(self), *arguments, **keywords)
    _traces.setdefault(self, weakref.WeakSet()).add(graph)
    return stock(self, *arguments, **keywords)


def check_traces(model: keras.Layer, values: Sequence[tuple[Any, np.ndarray]]) -> None:
    """Raises if these values change statistics that a traced function holds as constants."""
    incoming = {id(variable): value for variable, value in values}

    def is_stale(layer: keras.Layer) -> bool:
        return bool(_traces.get(layer)) and any(
            not np.array_equal(tf.convert_to_tensor(each), incoming[id(each)])
            for each in layer.variables
            if id(each) in incoming
        )

    if not (
        stale := [*filter(is_stale, keras_internals.layers_of(model, keras.layers.Normalization))]
    ):
        return
    for part in keras_internals.layers_of(model, keras.Model):
        for kind in ("train", "test", "predict"):
            if getattr(part, f"{kind}_function", None) is not None:
                getattr(part, f"make_{kind}_function")(force=True)
    gc.collect()
    for layer in filter(is_stale, stale):
        raise ValueError(
            f"A tf.function or a dataset holds the statistics of layer '{layer.name}' as "
            "constants, and the checkpoint has others. Restore before you create it, or have it "
            "call the whole model, whose traces follow every restore."
        )
