"""TensorFlow and Keras with no custom op."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks.contenders import LEARNING_RATE, Case, _tensorflow
from benchmarks.contenders._tensorflow import training_step, use_threads
from benchmarks.workloads import Workload

__all__ = ["use_threads"]


def version() -> str:
    return f"TensorFlow {tf.__version__}, Keras {keras.__version__}"


def bag(workload: Workload) -> Case:
    matrix = tf.Variable(workload.values())

    @tf.function
    def call(ids: tf.RaggedTensor) -> tf.Tensor:
        return tf.nn.embedding_lookup_sparse(matrix, ids, None, "sum", allow_fast_lookup=True)

    return Case(lambda batch: tf.RaggedTensor.from_tensor(batch[0]), call)


def compiled_bag(workload: Workload) -> Case:
    """XLA fuses the gather with the sum."""
    matrix = tf.Variable(workload.values())
    call = tf.function(lambda ids: tf.reduce_sum(tf.gather(matrix, ids), 1), jit_compile=True)
    return Case(lambda batch: tf.constant(batch[0]), call)


class SparseAdagrad(keras.optimizers.Adagrad):
    """Calls TensorFlow's sparse kernel, where Keras takes the root of every row's accumulator."""

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        if not isinstance(gradient, tf.IndexedSlices):
            return super().update_step(gradient, variable, learning_rate)
        rows, places = tf.unique(gradient.indices)
        tf.raw_ops.ResourceSparseApplyAdagradV2(
            var=variable.handle,
            accum=self._accumulators[self._get_variable_index(variable)].value.handle,
            lr=learning_rate,
            epsilon=self.epsilon,
            grad=tf.math.unsorted_segment_sum(gradient.values, places, tf.size(rows)),
            indices=rows,
        )
        return None


def _adagrad(sparse: bool) -> keras.optimizers.Optimizer:
    return (SparseAdagrad if sparse else keras.optimizers.Adagrad)(LEARNING_RATE)


def step(workload: Workload, sparse: bool = False) -> Case:
    layer = keras.layers.Embedding(workload.rows, workload.dim, weights=[workload.values()])
    optimizer = _adagrad(sparse)
    call = training_step(workload, lambda ids: tf.reduce_sum(layer(ids), 1), layer, optimizer)

    def read(rows: np.ndarray) -> tf.Tensor:
        return layer(rows)

    return Case(lambda batch: tf.constant(batch[0]), call, read)


def click_model(shrink: int, sparse: bool = False) -> float:
    def embed(workload: Workload, inputs: dict[str, Any]) -> Any:
        rows = [keras.layers.Embedding(workload.rows, workload.dim)(ids) for ids in inputs.values()]
        return keras.layers.Concatenate()(rows)

    return _tensorflow.click_model_fit(keras, embed, _adagrad(sparse), shrink, hashed=False)()


class _ConstantRows(keras.layers.Layer):
    """With `differentiated`, the model takes their gradient, as it must for any table."""

    def __init__(self, workload: Workload, differentiated: bool) -> None:
        super().__init__()
        self.rows = tf.constant(workload.upstream() / 20)
        self.handle = self.add_weight((), "zeros", trainable=differentiated)

    def call(self, ids: dict[str, Any]) -> tf.Tensor:
        @tf.custom_gradient
        def rows(_handle: tf.Tensor) -> Any:
            return self.rows, lambda gradient: gradient[0, 0]

        return rows(tf.convert_to_tensor(self.handle))


def constant_model(shrink: int, differentiated: bool = False) -> float:
    def embed(workload: Workload, inputs: dict[str, Any]) -> Any:
        return _ConstantRows(workload, differentiated)(inputs)

    optimizer = keras.optimizers.Adagrad(LEARNING_RATE)
    return _tensorflow.click_model_fit(keras, embed, optimizer, shrink, hashed=False)()
