"""TensorFlow Recommenders Addons, on the last TensorFlow that it supports."""

import os

os.environ["TF_USE_LEGACY_KERAS"] = "1"

from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_recommenders_addons as addons

from benchmarks.contenders import LEARNING_RATE, Case
from benchmarks.contenders._tensorflow import training_step, use_threads
from benchmarks.workloads import Workload

__all__ = ["use_threads"]

de = addons.dynamic_embedding


def version() -> str:
    return f"TFRA {addons.__version__} on TensorFlow {tf.__version__}"


def _filled_layer(workload: Workload) -> Any:
    layer = de.keras.layers.SquashedEmbedding(workload.dim, init_capacity=workload.rows)
    for rows, values in workload.value_chunks():
        layer.params.upsert(workload.keys[rows], values)
    return layer


def _adagrad() -> Any:
    return de.DynamicEmbeddingOptimizer(tf.keras.optimizers.legacy.Adagrad(LEARNING_RATE))


def lookup(workload: Workload) -> Case:
    layer = _filled_layer(workload)
    return Case(lambda batch: tf.constant(workload.keys[batch[0]]), tf.function(layer))


def step(workload: Workload) -> Case:
    layer = _filled_layer(workload)

    def read(rows: np.ndarray) -> tf.Tensor:
        return layer.params.lookup(workload.keys[rows])

    call = training_step(workload, layer, layer, _adagrad())
    return Case(lambda batch: tf.constant(workload.keys[batch[0]]), call, read)
