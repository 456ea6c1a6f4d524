"""`join`."""

import tensorflow as tf

from mxrec._comm.world import current_world
from mxrec._keras import wrappers


def join(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Lets ranks with different numbers of batches finish together. Every rank must call it.

    A rank that runs out goes on with batches of no samples, which Keras's losses and
    `BatchNormalization` are made to pass over.

    A dataset that does not know its length is read through once, here, to count it, and must give
    as many batches each time. Outside mpirun the dataset is returned as it is.
    """
    if not isinstance(dataset, tf.data.Dataset):
        raise TypeError(f"`dataset` must be a batched tf.data.Dataset. Received: {dataset!r}")
    world = current_world()
    if world is None:
        return dataset
    empty = tf.nest.map_structure(_no_samples, dataset.element_spec)
    count = int(dataset.cardinality())
    if count == tf.data.UNKNOWN_CARDINALITY:
        count = int(dataset.reduce(tf.constant(0, tf.int64), lambda total, _: total + 1))
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(count))
    counts = world.all_gather("join", count)
    if set(counts) == {tf.data.INFINITE_CARDINALITY}:
        return dataset
    wrappers.install("join")
    most = tf.data.INFINITE_CARDINALITY if tf.data.INFINITE_CARDINALITY in counts else max(counts)
    return dataset.concatenate(tf.data.Dataset.from_tensors(empty).repeat(max(-1, most - count)))


def _no_samples(spec: tf.TypeSpec) -> object:
    if not getattr(getattr(spec, "shape", None), "rank", None):
        raise ValueError(
            f"`dataset` must be batched, with a known rank for each part. Received a part {spec}. "
            "Call join after batch."
        )
    shape = [0, *(1 if size is None else size for size in spec.shape[1:])]
    if isinstance(spec, tf.RaggedTensorSpec):
        dense = tf.zeros(shape, spec.dtype)
        for _ in range(spec.ragged_rank):
            dense = tf.reshape(dense, [0, *dense.shape[2:]])
        splits = [tf.zeros(1, spec.row_splits_dtype)] * spec.ragged_rank
        return tf.RaggedTensor.from_nested_row_splits(dense, splits)
    if isinstance(spec, tf.SparseTensorSpec):
        return tf.SparseTensor(tf.zeros((0, len(shape)), tf.int64), tf.zeros(0, spec.dtype), shape)
    return tf.zeros(shape, spec.dtype)
