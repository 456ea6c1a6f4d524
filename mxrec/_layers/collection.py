"""`SparseEmbeddingCollection`."""

import functools
import types
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from mxrec._bags.ids import as_tensor
from mxrec._base import arguments
from mxrec._layers.embedding import SparseEmbedding
from mxrec._table.lookup import look_up
from mxrec._tf import keras_internals


@keras.saving.register_keras_serializable(package="mxrec")
class SparseEmbeddingCollection(keras.layers.Layer):
    """Looks many features up with one op, and gives what calling each layer would.

    >>> items = mxrec.SparseEmbedding(4, combiner="mean")
    >>> features = {"user": mxrec.SparseEmbedding(2), "item": items, "history": items}
    >>> collection = mxrec.SparseEmbeddingCollection(features, concatenate=True)
    >>> collection({"user": [7], "item": [3], "history": [[1, 2]]}).shape
    TensorShape([1, 10])

    Args:
        layers: The `SparseEmbedding` of each feature. Features may share one.
        concatenate: If True, the output is one tensor, with the features side by side in the
            order of `layers`. Otherwise it is a dict.
        **layer_kwargs: The arguments of every Keras layer.

    Call arguments:
        ids: A dict with each feature's ids. Other entries are passed over.
        weights: A dict with the weights of those features that have any.
        timestamps, training: As for `SparseEmbedding`, and the same for every feature.
    """

    def __init__(
        self, layers: Mapping[str, SparseEmbedding], concatenate: bool = False, **layer_kwargs: Any
    ) -> None:
        super().__init__(**{"autocast": False, **layer_kwargs})
        if not (isinstance(layers, Mapping) and layers):
            raise ValueError(
                f"`layers` must be a dict of one or more features. Received: {layers!r}"
            )
        for feature, layer in layers.items():
            if not (isinstance(feature, str) and isinstance(layer, SparseEmbedding)):
                raise TypeError(
                    "`layers` must map feature names to SparseEmbedding layers. "
                    f"Received: {feature!r}: {layer!r}"
                )
            if layer.activity_regularizer is not None:
                raise ValueError(
                    f"Layer '{layer.name}' has an activity_regularizer, which a collection does "
                    "not call. Set it on the collection."
                )
        self._concatenate = arguments.boolean("concatenate", concatenate)
        self._members = list(dict.fromkeys(layers.values()))
        self._names = list(layers)
        self._places = [self._members.index(layer) for layer in layers.values()]
        for feature, layer in layers.items():
            layer.table._labels["features"].add(feature)
        if not layer_kwargs.get("trainable", True):
            self.trainable = False  # reaches the members
        keras_internals.forgo_rematerialization(self)
        self.supports_jit = False
        self.supports_masking = any(layer.supports_masking for layer in self._members)
        self.built = True

    @property
    def features(self) -> Mapping[str, SparseEmbedding]:
        """Each feature's layer."""
        # Not a dict, which Keras would search for layers to save.
        members = (self._members[place] for place in self._places)
        return types.MappingProxyType(dict(zip(self._names, members, strict=True)))

    @tf.autograph.experimental.do_not_convert
    def __call__(
        self,
        ids: Mapping[str, Any],
        weights: Mapping[str, Any] | None = None,
        timestamps: Any = None,
        training: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        features = self.features
        if not isinstance(ids, Mapping) or features.keys() - ids.keys():
            received = list(ids) if isinstance(ids, Mapping) else type(ids).__name__
            raise ValueError(
                f"'{self.name}' takes a dict with the ids of {list(features)}. Received: {received}"
            )
        if weights is not None:
            if not isinstance(weights, Mapping) or weights.keys() - features.keys():
                received = list(weights) if isinstance(weights, Mapping) else type(weights).__name__
                raise ValueError(
                    f"`weights` must be a dict for some of {list(features)}. Received: {received}"
                )
            kwargs["weights"] = {name: features[name]._as_weights(w) for name, w in weights.items()}
        if timestamps is not None:
            kwargs["timestamps"] = as_tensor(timestamps, tf.int64)
        if training is not None:
            kwargs["training"] = training
        tensors = {name: layer._as_ids(ids[name]) for name, layer in features.items()}
        return super().__call__(tensors, **kwargs)

    def call(
        self,
        ids: dict[str, Any],
        weights: dict[str, Any] | None = None,
        timestamps: Any = None,
        training: bool | None = None,
    ) -> Any:
        features = [
            layer._feature(ids[name], (weights or {}).get(name), timestamps, bool(training))
            for name, layer in self.features.items()
        ]
        training = training if training is None else bool(training)
        outputs = look_up(features, training, self._concatenate)
        return outputs[0] if self._concatenate else dict(zip(self._names, outputs, strict=True))

    def compute_output_spec(self, ids: dict[str, Any], *_: Any, **__: Any) -> Any:
        specs = {
            name: layer.compute_output_spec(ids[name]) for name, layer in self.features.items()
        }
        if not self._concatenate:
            return specs
        first = specs[self._names[0]]
        shape = keras.ops.concatenate(list(specs.values()), -1).shape
        return keras.KerasTensor(shape, first.dtype, ragged=first.ragged)

    def compute_mask(self, ids: dict[str, Any], previous_mask: Any = None) -> Any:
        earlier = previous_mask or {}
        masks = {
            name: layer.compute_mask(ids[name], earlier.get(name))
            for name, layer in self.features.items()
        }
        if not self._concatenate:
            return masks
        # As in Keras's Concatenate, a place is masked only if it is in every feature.
        if any(mask is None for mask in masks.values()):
            return None
        return functools.reduce(keras.ops.logical_or, masks.values())

    def _trackable_children(self, *positional: Any, **keywords: Any) -> dict[str, Any]:
        """tf.train.Checkpoint passes over Keras's lists, and finds members here by feature."""
        members = {f"feature {name}": layer for name, layer in self.features.items()}
        return {**super()._trackable_children(*positional, **keywords), **members}

    def _lookup_dependency(self, name: str, *_: Any, **__: Any) -> Any:
        return self._trackable_children().get(name)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "members": [keras_internals.serialize_as_shared(layer) for layer in self._members],
            "names": list(self._names),
            "places": list(self._places),
            "concatenate": self._concatenate,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "SparseEmbeddingCollection":
        config = dict(config)
        members = [keras.saving.deserialize_keras_object(each) for each in config.pop("members")]
        layers = (members[place] for place in config.pop("places"))
        return cls(dict(zip(config.pop("names"), layers, strict=True)), **config)
