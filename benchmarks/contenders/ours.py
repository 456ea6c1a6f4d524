"""mxrec, through its public interface inside tf.function."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

import mxrec
from benchmarks import memory, workloads
from benchmarks.contenders import LEARNING_RATE, Case
from benchmarks.contenders._tensorflow import training_step, use_threads
from benchmarks.workloads import Workload

__all__ = ["use_threads"]

_OPTIMIZERS = {
    "adagrad": keras.optimizers.Adagrad,
    "rowwise_adagrad": mxrec.optimizers.RowwiseAdagrad,
}


def version() -> str:
    return f"mxrec {mxrec.__version__}"


def new_layer(dim: int, optimizer: str = "adagrad", **arguments: Any) -> mxrec.SparseEmbedding:
    fused = _OPTIMIZERS[optimizer](LEARNING_RATE)
    return mxrec.SparseEmbedding(dim, combiner="sum", optimizer=fused, **arguments)


def filled_layer(workload: Workload, **arguments: Any) -> mxrec.SparseEmbedding:
    layer = new_layer(workload.dim, **arguments)
    for rows, values in workload.value_chunks():
        layer.table.assign(workload.keys[rows], values)
    return layer


def bag(workload: Workload, mode: str = "sum", padding: bool = False) -> Case:
    matrix = tf.Variable(workload.values())
    padding_idx = workloads.PADDING_ROW if padding else None

    @tf.function
    def call(ids: tf.Tensor) -> tf.Tensor:
        return mxrec.embedding_bag(matrix, ids, mode=mode, padding_idx=padding_idx)

    return Case(
        lambda batch: tf.constant(workloads.padded(batch[0]) if padding else batch[0]), call
    )


def lookup(workload: Workload) -> Case:
    layer = filled_layer(workload)
    return Case(lambda batch: tf.constant(workload.keys[batch[0]]), tf.function(layer))


def step(workload: Workload, **arguments: Any) -> Case:
    layer = filled_layer(workload, **arguments)

    def read(rows: np.ndarray) -> tf.Tensor:
        return layer.table.lookup(workload.keys[rows])

    call = training_step(workload, layer, layer, keras.optimizers.SGD())
    return Case(lambda batch: tf.constant(workload.keys[batch[0]]), call, read)


def footprint(rows: int) -> dict[str, float]:
    """Bytes a key beyond values and optimizer state, as the operating system counts them."""
    workload = Workload(rows=rows)
    # A first table takes the costs that TensorFlow pays once.
    filled_layer(Workload(rows=100_000))
    payload = 2 * 4 * workload.dim
    workload.keys  # noqa: B018 (made before the count starts)
    with memory.watch() as used:
        layer = filled_layer(workload)
    return {
        "resident": used.growth / rows - payload,
        "peak": used.peak_growth / rows - payload,
        "reported": layer.table.stats()["bytes"] / rows - payload,
    }
