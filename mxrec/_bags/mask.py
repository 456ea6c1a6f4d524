"""The Keras mask of an unpooled lookup."""

from typing import Any

import keras
import tensorflow as tf

from mxrec._bags.ids import AnyTensor, as_keys, map_ids


def is_none_of(keys: tf.Tensor, sorted_keys: list[int]) -> tf.Tensor:
    if not sorted_keys:
        return tf.ones_like(keys, tf.bool)
    others = tf.constant(sorted_keys, tf.int64)
    if len(sorted_keys) == 1:
        return tf.not_equal(keys, others[0])
    nearest = tf.gather(others, tf.searchsorted(others[:-1], tf.reshape(keys, [-1])))
    return tf.not_equal(keys, tf.reshape(nearest, tf.shape(keys)))


@keras.saving.register_keras_serializable(package="mxrec")
class PaddingMask(keras.Operation):
    """True where there is an id that is none of `padding`.

    It is a Keras operation so that a functional model can include it in its graph and save it.
    """

    def __init__(self, padding: list[int], name: str | None = None) -> None:
        super().__init__(name=name)
        self._padding = sorted(padding)

    def compute_output_spec(self, ids: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(ids.shape, "bool", ragged=ids.ragged)

    def call(self, ids: AnyTensor) -> AnyTensor:
        mask = map_ids(self._is_real, ids)
        if isinstance(mask, tf.SparseTensor):
            real = tf.cast(mask.values, tf.int32)
            return tf.ensure_shape(tf.scatter_nd(ids.indices, real, ids.dense_shape) > 0, ids.shape)
        return mask

    def _is_real(self, ids: tf.Tensor) -> tf.Tensor:
        return is_none_of(as_keys(ids), self._padding)

    def get_config(self) -> dict[str, Any]:
        return {"padding": self._padding, "name": self.name}
