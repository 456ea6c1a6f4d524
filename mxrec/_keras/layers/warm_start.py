"""Copies the rows and settings of a trained `keras.layers.Embedding` to a `SparseEmbedding`."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mxrec._bags.ids import as_keys, as_tensor, check_key_dtype
from mxrec._config import initializer_spec
from mxrec._table.core import TableCore
from mxrec._table.table import Table
from mxrec._tf import keras_internals

_CHUNK_VALUES = 1 << 22


class WarmStart:
    def __init__(self, layer: keras.layers.Embedding, keys: Any) -> None:
        if not isinstance(layer, keras.layers.Embedding):
            raise TypeError(f"`layer` must be a keras.layers.Embedding. Received: {layer!r}")
        if not layer.built:
            raise ValueError(
                f"Layer '{layer.name}' has no rows yet. Build or load its model first."
            )
        self._layer, count = layer, layer.input_dim
        self._keys = as_tensor(np.arange(count) if keys is None else keys, tf.int64)
        check_key_dtype(self._keys.dtype, layer.name)
        if not isinstance(self._keys, tf.Tensor) or self._keys.shape != [count]:
            raise ValueError(
                f"`keys` must hold an id for each of the {count} rows of layer '{layer.name}'. "
                f"Received shape {self._keys.shape}"
            )
        _, places, counts = tf.unique_with_counts(as_keys(self._keys))
        if len(counts) < count:
            repeated = self._keys[tf.argmax(tf.gather(counts, places))].numpy()
            raise ValueError(
                f"`keys` must be distinct, but repeats {np.asarray(repeated).item()!r}."
            )

    def layer_arguments(self) -> dict[str, Any]:
        layer, first = self._layer, self._keys[0].numpy()
        is_zero = not isinstance(first, bytes) and bool(first == 0)
        policy, initializer = layer.dtype_policy, layer.embeddings_initializer
        try:
            initializer_spec.parse("embeddings_initializer", initializer)
        except ValueError:
            # An initializer that needs the matrix's shape cannot initialise new keys. The existing
            # rows are copied, so they do not need it.
            initializer = "uniform"
        return {
            "dim": layer.output_dim,
            "name": None if keras_internals.is_automatic(layer.name, type(layer)) else layer.name,
            "dtype": policy if policy.quantization_mode is None else policy.compute_dtype,
            "trainable": layer.trainable,
            "embeddings_initializer": initializer,
            "embeddings_regularizer": layer.embeddings_regularizer,
            "embeddings_constraint": layer.embeddings_constraint,
            "activity_regularizer": layer.activity_regularizer,
            "mask_zero": layer.mask_zero and is_zero,
            "padding_idx": first if layer.mask_zero and not is_zero else None,
            "default_value": self._unknown_row(),
        }

    def _unknown_row(self) -> Any:
        """Returns the row of the vocabulary's token for unknown ids, or 0 if it has none.

        A lookup layer puts that token first, or right after the mask token.
        """
        token = b"[UNK]" if self._keys.dtype == tf.string else -1
        first = self._keys[:2].numpy().tolist()
        if token not in first:
            return 0.0
        return tf.cast(self._rows(tf.constant([first.index(token)]))[0], tf.float32).numpy()

    def _rows(self, places: tf.Tensor) -> tf.Tensor:
        # Only a quantized layer is called, to dequantize. A call under mixed precision would round.
        layer = self._layer
        return layer(places) if layer.quantization_mode else tf.gather(layer.embeddings, places)

    def copy_into(self, table: TableCore) -> None:
        layer = self._layer
        if table.config.dim != layer.output_dim:
            raise ValueError(
                f"Layer '{layer.name}' has rows of {layer.output_dim} values. Leave `dim` out."
            )
        size, argument = table.config.capacity
        if 0 < size < layer.input_dim - (table.config.padding.padding_idx is not None):
            raise ValueError(
                f"Layer '{layer.name}' has {layer.input_dim} rows, which do not fit {argument}="
                f"{size}. Raise that size."
            )
        if table.config.storage.keep_strings and self._keys.dtype != tf.string:
            raise ValueError(
                f"keep_strings=True needs a string for each row of layer '{layer.name}'. Give "
                "them as `keys`."
            )
        step = 1 + _CHUNK_VALUES // layer.output_dim
        for start in range(0, layer.input_dim, step):
            places = tf.range(start, min(start + step, layer.input_dim))
            Table(table).assign(tf.gather(self._keys, places), self._rows(places))
        table.warn_of_left_out(table.stats().evicted)
