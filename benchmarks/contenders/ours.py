"""mxrec, through its public interface inside tf.function."""

import statistics
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import mxrec
from benchmarks import memory, workloads
from benchmarks.contenders import LEARNING_RATE, Case, _tensorflow
from benchmarks.contenders._tensorflow import call_times, inference, training_step, use_threads
from benchmarks.workloads import A, Workload

__all__ = ["use_threads"]

_OPTIMIZERS = {
    "adagrad": keras.optimizers.Adagrad,
    "rowwise_adagrad": mxrec.optimizers.RowwiseAdagrad,
}


def version() -> str:
    return f"mxrec {mxrec.__version__}"


def new_layer(
    dim: int, optimizer: str = "adagrad", clipping: str | None = None, **arguments: Any
) -> mxrec.SparseEmbedding:
    fused = _OPTIMIZERS[optimizer](LEARNING_RATE, **({clipping: 1.0} if clipping else {}))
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


def lookup(workload: Workload, **arguments: Any) -> Case:
    layer = filled_layer(workload, **arguments)
    return Case(lambda batch: tf.constant(workload.keys[batch[0]]), inference(layer))


def step(workload: Workload, **arguments: Any) -> Case:
    layer = filled_layer(workload, **arguments)

    def read(rows: np.ndarray) -> tf.Tensor:
        return layer.table.lookup(workload.keys[rows])

    fused: Any = layer.table.optimizer
    optimizer = keras.optimizers.SGD(global_clipnorm=fused.global_clipnorm)
    call = training_step(workload, layer, layer, optimizer)
    return Case(lambda batch: tf.constant(workload.keys[batch[0]]), call, read)


def _collection(workload: Workload, names: list[str], **arguments: Any) -> Any:
    layers = {name: filled_layer(workload, **arguments) for name in names}
    return mxrec.SparseEmbeddingCollection(layers, concatenate=True)


def collection_step(workload: Workload, as_dict: bool = True, **arguments: Any) -> Case:
    names = _tensorflow.names_of(workload.tables)
    collection = _collection(workload, names, **arguments)

    def prepare(batch: np.ndarray) -> Any:
        keys = workload.keys[batch]
        if as_dict:
            return dict(zip(names, map(tf.constant, keys), strict=True))
        return tf.constant(keys[..., 0].T)

    def read(rows: np.ndarray) -> tf.Tensor:
        return collection.features[names[-1]].table.lookup(workload.keys[rows])

    return Case(
        prepare, training_step(workload, collection, collection, keras.optimizers.SGD()), read
    )


def traffic(shrink: int) -> float:
    def embed(tables: list[Workload]) -> tuple[Any, Callable[[], int]]:
        layers = dict(
            zip(_tensorflow.names_of(len(tables)), map(filled_layer, tables), strict=True)
        )
        collection = mxrec.SparseEmbeddingCollection(layers, concatenate=True)
        return collection, lambda: sum(int(layer.table.size()) for layer in layers.values())

    return _tensorflow.traffic_time(embed, keras.optimizers.SGD(), shrink)


def fill_times(shrink: int) -> list[float]:
    layer = new_layer(A.dim)
    call = training_step(A, lambda ids: layer(ids, training=True), layer, keras.optimizers.SGD())
    return _tensorflow.filling_times(call, layer.table.size, shrink)


def fill(shrink: int) -> float:
    return statistics.mean(fill_times(shrink))


def click_model_fit(shrink: int, rank: int = 0, ranks: int = 1) -> Callable[[], float]:
    return _tensorflow.click_model_fit(
        keras,
        lambda workload, inputs: _collection(workload, list(inputs))(inputs),
        mxrec.distributed.DistributedOptimizer(keras.optimizers.Adagrad(LEARNING_RATE)),
        shrink,
        share=(rank, ranks),
        callbacks=[mxrec.callbacks.Distributed()],
    )


def click_model(shrink: int) -> float:
    return click_model_fit(shrink)()


def lookup_and_step(workload: dict[str, int], ids: str, uneven: bool) -> list[float]:
    """The median milliseconds of each."""
    shape = Workload(**workload)
    layer, batches = filled_layer(shape), [shape.keys[batch[0]] for batch in shape.batches(ids)]
    inputs = list(map(tf.constant, batches))
    if uneven:
        # Lengths follow a power law: most bags hold a few ids, and one holds an eighth of all.
        ends = np.cumsum(np.random.default_rng(0).permutation(1 / np.arange(1, shape.bags + 1)))
        splits = np.rint(np.append(0, ends) / ends[-1] * batches[0].size).astype(np.int64)
        inputs = [tf.RaggedTensor.from_row_splits(batch.ravel(), splits) for batch in batches]
    calls = inference(layer), training_step(shape, layer, layer, keras.optimizers.SGD())
    return [statistics.median(call_times(call, inputs * 5)) for call in calls]


def footprint(rows: int, payload: int = 2 * 4 * A.dim, **arguments: Any) -> dict[str, float]:
    """Bytes a key beyond `payload`, by default Adagrad's, as the operating system counts them."""
    workload = Workload(rows=rows)
    # A first table takes the costs that TensorFlow pays once.
    filled_layer(Workload(rows=100_000))
    workload.keys  # noqa: B018 (made before the count starts)
    with memory.watch() as used:
        layer = filled_layer(workload, **arguments)
    return {
        "resident": used.growth / rows - payload,
        "peak": used.peak_growth / rows - payload,
        "reported": layer.table.stats()["bytes"] / rows - payload,
    }
