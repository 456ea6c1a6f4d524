"""The base class of `SparseEmbedding` and `SparseEmbeddingCollection`."""

import contextvars
from typing import Any

import keras
import tensorflow as tf

from mxrec._bags.ids import as_tensor
from mxrec._base.runtime import set_to
from mxrec._tf import keras_internals

# The default `combiner` of a call, which selects the layer's own. None would mean no pooling.
OWN = "default"

# Keras gives `compute_mask` no call arguments, so a call that overrides the combiner records it
# here.
_call: contextvars.ContextVar[tuple[Any, Any]] = contextvars.ContextVar(
    "layer and combiner", default=(None, OWN)
)


class _GrowingCount(int):
    """A count that `model.summary()` prints with "(grows)", since a new table is still small."""

    def __format__(self, spec: str) -> str:
        return super().__format__(spec) + (" (grows)" if spec == "," else "")


class LookupLayer(keras.layers.Layer):
    def __init__(self, **layer_kwargs: Any) -> None:
        # Weights stay float32 under mixed precision; only the output is cast.
        super().__init__(**{"autocast": False, **layer_kwargs})
        keras_internals.forgo_rematerialization(self)
        self.supports_jit = False

    def _run(
        self,
        ids: Any,
        timestamps: Any,
        training: bool | None,
        combiner: Any,
        kwargs: dict[str, Any],
    ) -> Any:
        """Calls the layer with only the arguments that were given: a subclass may lack others."""
        if timestamps is not None:
            kwargs["timestamps"] = as_tensor(timestamps, tf.int64)
        if training is not None:
            kwargs["training"] = training
        if combiner == OWN:
            return super().__call__(ids, **kwargs)
        with set_to(_call, (self, combiner)):
            return super().__call__(ids, combiner=combiner, **kwargs)

    def _combiner_of_call(self) -> Any:
        layer, combiner = _call.get()
        return combiner if layer is self else OWN

    def _has_unpooled_output(self, combiner: Any) -> bool:
        raise NotImplementedError

    @property
    def supports_masking(self) -> bool:
        combiner = self._combiner_of_call()
        return self._supports_masking if combiner == OWN else self._has_unpooled_output(combiner)

    @supports_masking.setter
    def supports_masking(self, value: bool) -> None:
        self._supports_masking = value

    def count_params(self) -> int:
        """Returns the number of values in the table's current rows and in any dense weights."""
        return _GrowingCount(super().count_params())
