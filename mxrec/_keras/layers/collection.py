"""`SparseEmbeddingCollection`."""

import functools
import types
from collections.abc import Mapping
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf

from mxrec._base import arguments
from mxrec._keras.layers.embedding import SparseEmbedding
from mxrec._keras.layers.lookup_layer import OWN, LookupLayer
from mxrec._table.feature import look_up
from mxrec._tf import keras_internals
from mxrec._tf.autograph import do_not_convert


@keras.saving.register_keras_serializable(package="mxrec")
class SparseEmbeddingCollection(LookupLayer):
    """Looks up many features with one op, and returns what calling each layer would.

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
        ids: A dict with each feature's ids; other entries are passed over. Or one dense tensor,
            `[batch, features]` or `[batch, features, bag]`, in the order of `layers`.
        weights: A dict with the weights of those features that have any.
        timestamps, training: As for `SparseEmbedding`, and the same for every feature.
        combiner: The pooling of this call: one for all features, or a dict for some of them.
    """

    def __init__(
        self, layers: Mapping[str, SparseEmbedding], concatenate: bool = False, **layer_kwargs: Any
    ) -> None:
        super().__init__(**layer_kwargs)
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
            layer._core.labels["features"].add(feature)
        if not layer_kwargs.get("trainable", True):
            self.trainable = False  # The setter also freezes the member layers.
        self.supports_masking = any(layer.supports_masking for layer in self._members)
        self.built = True

    @property
    def features(self) -> Mapping[str, SparseEmbedding]:
        """Each feature's layer."""
        # Keras would search a plain dict for layers to save, so this is a read-only view.
        members = (self._members[place] for place in self._places)
        return types.MappingProxyType(dict(zip(self._names, members, strict=True)))

    @do_not_convert
    def __call__(
        self,
        ids: Any,
        weights: Mapping[str, Any] | None = None,
        timestamps: Any = None,
        training: bool | None = None,
        *,
        combiner: Mapping[str, str | None] | str | None = OWN,
        **kwargs: Any,
    ) -> Any:
        features, poolings = self.features, self._poolings(combiner)
        if isinstance(ids, Mapping) and features.keys() - ids.keys():
            self._refuse(list(ids))
        if weights is not None:
            if not isinstance(weights, Mapping) or weights.keys() - features.keys():
                received = list(weights) if isinstance(weights, Mapping) else type(weights).__name__
                raise ValueError(
                    f"`weights` must be a dict for some of {list(features)}. Received: {received}"
                )
            kwargs["weights"] = {
                name: features[name]._as_weights(w, poolings[name]) for name, w in weights.items()
            }
        if isinstance(ids, Mapping):
            ids = {name: layer._as_ids(ids[name]) for name, layer in features.items()}
        else:
            ids = self._as_stacked(ids)
        combiner = dict(combiner) if isinstance(combiner, Mapping) else combiner
        return self._run(ids, timestamps, training, combiner, kwargs)

    def _refuse(self, received: Any) -> NoReturn:
        raise ValueError(
            f"'{self.name}' takes a dict with the ids of {self._names}, or one dense tensor of "
            f"shape [batch, {len(self._names)}]. Received: {received}"
        )

    def _as_stacked(self, ids: Any) -> Any:
        # A list with a tensor for each feature is refused: it would stack as [features, batch].
        if not isinstance(ids, tf.Tensor | np.ndarray | keras.KerasTensor) or any(
            getattr(ids, kind, False) for kind in ("ragged", "sparse")
        ):
            self._refuse(type(ids).__name__)
        ids = self._members[0]._core.as_ids(ids)
        if isinstance(ids, tf.Tensor) and ids.shape.rank is None:
            self._refuse("a tensor of unknown rank. Give it one with tf.ensure_shape.")
        if len(ids.shape) < 2 or ids.shape[1] not in (None, len(self._names)):
            self._refuse(f"shape {ids.shape}")
        return ids

    def _by_feature(self, ids: Any) -> Mapping[str, Any]:
        if isinstance(ids, Mapping):
            return ids
        if isinstance(ids, keras.KerasTensor):
            return {name: ids[:, i] for i, name in enumerate(self._names)}
        # After the transpose each feature's ids are contiguous, so unstacking copies nothing.
        ids = tf.ensure_shape(ids, [None, len(self._names), *ids.shape[2:]])
        by_feature = tf.transpose(ids, [1, 0, *range(2, ids.shape.rank)])
        return dict(zip(self._names, tf.unstack(by_feature), strict=True))

    def _poolings(self, combiner: Any) -> dict[str, str | None]:
        """Returns each feature's combiner, given the `combiner` argument of a call."""
        chosen = combiner if isinstance(combiner, Mapping) else dict.fromkeys(self._names, combiner)
        if chosen.keys() - set(self._names):
            raise ValueError(
                f"`combiner` must be one for all features, or a dict for some of {self._names}. "
                f"Received: {list(chosen)}"
            )
        return {
            name: layer._pooling(chosen.get(name, OWN)) for name, layer in self.features.items()
        }

    def _has_unpooled_output(self, combiner: Any) -> bool:
        return None in self._poolings(combiner).values()

    def call(
        self,
        ids: Any,
        weights: dict[str, Any] | None = None,
        timestamps: Any = None,
        training: bool | None = None,
        *,
        combiner: Any = OWN,
    ) -> Any:
        ids, poolings = self._by_feature(ids), self._poolings(combiner)
        features = [
            layer._feature(
                ids[name], (weights or {}).get(name), timestamps, training, poolings[name]
            )
            for name, layer in self.features.items()
        ]
        outputs = look_up(features, training, self._concatenate)
        return outputs[0] if self._concatenate else dict(zip(self._names, outputs, strict=True))

    def compute_output_spec(self, ids: Any, *_: Any, **kwargs: Any) -> Any:
        ids, poolings = self._by_feature(ids), self._poolings(kwargs.get("combiner", OWN))
        specs = {
            name: layer.compute_output_spec(
                ids[name],
                **({} if poolings[name] == layer.combiner else {"combiner": poolings[name]}),
            )
            for name, layer in self.features.items()
        }
        if not self._concatenate:
            return specs
        first = specs[self._names[0]]
        shape = keras.ops.concatenate(list(specs.values()), -1).shape
        return keras.KerasTensor(shape, first.dtype, ragged=first.ragged)

    def compute_mask(self, ids: Any, previous_mask: Any = None) -> Any:
        ids, poolings = self._by_feature(ids), self._poolings(self._combiner_of_call())
        earlier = {} if previous_mask is None else self._by_feature(previous_mask)
        masks = {
            name: layer._mask(ids[name], earlier.get(name), poolings[name])
            for name, layer in self.features.items()
        }
        if not self._concatenate:
            return masks
        # As in Keras's Concatenate, a position is masked only if every feature masks it.
        if any(mask is None for mask in masks.values()):
            return None
        return functools.reduce(keras.ops.logical_or, masks.values())

    def _trackable_children(self, *positional: Any, **keywords: Any) -> dict[str, Any]:
        """Lists the member layers by feature, because tf.train.Checkpoint skips Keras's lists."""
        members = {f"feature {name}": layer for name, layer in self.features.items()}
        return {**super()._trackable_children(*positional, **keywords), **members}

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        return (cached_dependencies or self._trackable_children()).get(name)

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
