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


def step(workload: Workload) -> Case:
    layer = keras.layers.Embedding(workload.rows, workload.dim, weights=[workload.values()])
    optimizer = keras.optimizers.Adagrad(LEARNING_RATE)
    call = training_step(workload, lambda ids: tf.reduce_sum(layer(ids), 1), layer, optimizer)

    def read(rows: np.ndarray) -> tf.Tensor:
        return layer(rows)

    return Case(lambda batch: tf.constant(batch[0]), call, read)


def click_model(shrink: int) -> float:
    def embed(workload: Workload, inputs: dict[str, Any]) -> Any:
        rows = [keras.layers.Embedding(workload.rows, workload.dim)(ids) for ids in inputs.values()]
        return keras.layers.Concatenate()(rows)

    optimizer = keras.optimizers.Adagrad(LEARNING_RATE)
    return _tensorflow.click_model_fit(keras, embed, optimizer, shrink, hashed=False)()
