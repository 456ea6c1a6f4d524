"""TensorFlow Recommenders Addons, on the last TensorFlow that it supports."""

import os

os.environ["TF_USE_LEGACY_KERAS"] = "1"

import itertools
import statistics
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_recommenders_addons as addons

from benchmarks.contenders import LEARNING_RATE, Case, _tensorflow
from benchmarks.contenders._tensorflow import inference, training_step, use_threads
from benchmarks.workloads import A, Workload

__all__ = ["use_threads"]

de = addons.dynamic_embedding


def version() -> str:
    return f"TFRA {addons.__version__} on TensorFlow {tf.__version__}"


_names = (f"table_{number}" for number in itertools.count())


def _filled_layer(workload: Workload, kind: Any = de.keras.layers.SquashedEmbedding) -> Any:
    # TFRA runs its initializer for every id of every lookup, so it gets the cheapest.
    zeros = tf.keras.initializers.Zeros()
    layer = kind(workload.dim, initializer=zeros, init_capacity=workload.rows, name=next(_names))
    for rows, values in workload.value_chunks():
        layer.params.upsert(workload.keys[rows], values)
    return layer


def _adagrad() -> Any:
    return de.DynamicEmbeddingOptimizer(tf.keras.optimizers.legacy.Adagrad(LEARNING_RATE))


def lookup(workload: Workload, with_unique: bool = True) -> Case:
    layer = _filled_layer(workload)
    layer.with_unique = with_unique
    return Case(lambda batch: tf.constant(workload.keys[batch[0]]), inference(layer))


def step(workload: Workload) -> Case:
    layer = _filled_layer(workload)

    def read(rows: np.ndarray) -> tf.Tensor:
        return layer.params.lookup(workload.keys[rows])

    call = training_step(workload, layer, layer, _adagrad())
    return Case(lambda batch: tf.constant(workload.keys[batch[0]]), call, read)


def fill(shrink: int) -> float:
    uniform = tf.keras.initializers.RandomUniform(-0.05, 0.05)  # as mxrec's default is
    layer = de.keras.layers.SquashedEmbedding(A.dim, initializer=uniform, name=next(_names))
    call = training_step(A, layer, layer, _adagrad())
    return statistics.mean(_tensorflow.filling_times(call, layer.params.size, shrink))


class _Joined(tf.keras.layers.Layer):
    def __init__(self, tables: list[Workload]) -> None:
        super().__init__()
        self.tables = list(map(_filled_layer, tables))

    def call(self, ids: dict[str, tf.Tensor]) -> tf.Tensor:
        return tf.concat([table(x) for table, x in zip(self.tables, ids.values(), strict=True)], 1)

    def size(self) -> int:
        return sum(int(table.params.size()) for table in self.tables)


def traffic(shrink: int) -> float:
    def embed(tables: list[Workload]) -> tuple[Any, Any]:
        return (joined := _Joined(tables)), joined.size

    return _tensorflow.traffic_time(embed, _adagrad(), shrink)


def click_model(shrink: int) -> float:
    def embed(workload: Workload, inputs: dict[str, Any]) -> Any:
        rows = [_filled_layer(workload, de.keras.layers.Embedding)(ids) for ids in inputs.values()]
        return tf.keras.layers.Concatenate()(rows)

    return _tensorflow.click_model_fit(tf.keras, embed, _adagrad(), shrink)()
