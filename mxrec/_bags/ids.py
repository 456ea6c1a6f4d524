"""Brings dense, ragged and sparse ids into the form of `Bags`."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from mxrec._bags import kernels
from mxrec._base.arguments import INT64_MAX

AnyTensor: TypeAlias = tf.Tensor | tf.RaggedTensor | tf.SparseTensor


@dataclasses.dataclass(frozen=True)
class Bags:
    """Ids, and how they divide into bags. `layout` is described in cc/ops/bag_call.h."""

    ids: tf.Tensor
    layout: str
    offsets: tf.Tensor | None = None
    weights: tf.Tensor | None = None
    # Gives an op's output the structure of the caller's ids. None if the output already has it.
    reshape: Callable[[tf.Tensor], AnyTensor] | None = None
    # Turns a value for each sample, [samples], into one for each of `ids`.
    per_id: Callable[[tf.Tensor], tf.Tensor] | None = None

    def restructure(self, output: tf.Tensor) -> AnyTensor:
        return output if self.reshape is None else self.reshape(output)


def as_tensor(value: Any, dtype_hint: tf.DType | None = None) -> Any:
    """Converts lists and arrays, and leaves every kind of tensor as it is."""
    if isinstance(value, tf.Tensor | tf.RaggedTensor | tf.SparseTensor | keras.KerasTensor):
        return value
    # Under a hint, TensorFlow would cast a pandas column of floats, or one with gaps, to integers.
    if hasattr(value, "__array__") and not isinstance(value, tf.Variable | keras.Variable):
        array = np.asarray(value)
        if array.dtype != object:
            return tf.convert_to_tensor(array)
        if array.size and isinstance(array.flat[0], np.ndarray):  # a column of vectors
            return tf.convert_to_tensor(np.array(array.tolist()))
        value = (
            array if not array.size or isinstance(array.flat[0], str | bytes) else array.tolist()
        )
    return tf.convert_to_tensor(value, dtype_hint=dtype_hint)


def check_key_dtype(dtype: Any, table_name: str) -> None:
    dtype = tf.as_dtype(dtype)
    if not (dtype.is_integer or dtype == tf.string):
        raise TypeError(
            f"Table '{table_name}' takes integer or string ids, but received {dtype.name}, in "
            'which distinct ids can be equal. Use keras.Input(dtype="int64"), and keep ids as '
            "integers in the input pipeline."
        )


def as_keys(ids: tf.Tensor) -> tf.Tensor:
    if ids.dtype == tf.string:
        return tf.strings.to_hash_bucket_fast(ids, INT64_MAX)
    return tf.cast(ids, tf.int64)


def map_ids(function: Callable[[tf.Tensor], tf.Tensor], ids: AnyTensor) -> AnyTensor:
    """Applies an element-wise function, and keeps the structure."""
    if isinstance(ids, tf.RaggedTensor):
        return ids.with_flat_values(function(ids.flat_values))
    return (
        ids.with_values(function(ids.values)) if isinstance(ids, tf.SparseTensor) else function(ids)
    )


def as_bags(ids: AnyTensor, weights: AnyTensor | None, pooled: bool) -> Bags:
    """Divides ids into bags. If `pooled`, the last axis is a bag; otherwise each id is one."""
    if weights is not None:
        if _kind(weights) != _kind(ids):
            raise TypeError(
                f"The ids are {_kind(ids)}, so their weights must be too, with the same "
                f"structure. Received {_kind(weights)} weights."
            )
        if not (weights.dtype.is_floating or weights.dtype.is_integer):
            raise TypeError(f"Weights must be real numbers. Received: {weights.dtype.name}")
    if isinstance(ids, tf.RaggedTensor):
        return _divide_ragged(ids, weights, pooled)
    if isinstance(ids, tf.SparseTensor):
        return _divide_sparse(ids, weights, pooled)
    layout = "last_axis" if pooled else "each"
    return Bags(ids, layout, weights=weights, per_id=lambda values: _spread(values, ids))


def _spread(values: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Repeats each value over one row of `like`."""
    shape = tf.shape(like)
    column = tf.reshape(values, tf.concat([shape[:1], tf.ones_like(shape[1:])], 0))
    return tf.broadcast_to(column, shape)


def times_of(timestamps: Any, ids: AnyTensor, bags: Bags) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns each id's timestamp, and the largest timestamp of the batch."""
    assert bags.per_id is not None
    if not (isinstance(timestamps, tf.Tensor) and timestamps.dtype.is_integer):
        raise TypeError(
            "`timestamps` must be a dense tensor of integers, one for each sample. Received: "
            f"{_kind(timestamps)} {timestamps.dtype.name}"
        )
    timestamps = tf.reshape(tf.cast(timestamps, tf.int64), [-1])
    samples = ids.nrows() if isinstance(ids, tf.RaggedTensor) else tf.reduce_prod(tf.shape(ids)[:1])
    message = "`timestamps` must hold one value for each sample: as many as the ids have rows."
    check = tf.debugging.assert_equal(tf.size(timestamps), tf.cast(samples, tf.int32), message)
    with tf.control_dependencies([check]):
        timestamps = tf.identity(timestamps)
    return bags.per_id(timestamps), tf.reduce_max(timestamps)


def _kind(tensor: AnyTensor) -> str:
    if isinstance(tensor, tf.RaggedTensor):
        return "ragged"
    return "sparse" if isinstance(tensor, tf.SparseTensor) else "dense"


def _if_equal(values: tf.Tensor, pairs: list[tuple[tf.Tensor, tf.Tensor]], what: str) -> tf.Tensor:
    """Returns `values`, behind assertions that the two tensors of each pair are equal."""
    message = f"The weights must have the same {what} as the ids."
    checks: list[Any] = []
    for ours, theirs in pairs:
        if ours is theirs:
            continue
        # Shapes come first, or the comparison would broadcast.
        same_shape = tf.debugging.assert_equal(tf.shape(ours), tf.shape(theirs), message)
        with tf.control_dependencies([same_shape]):
            checks.append(tf.debugging.assert_equal(ours, tf.cast(theirs, ours.dtype), message))
    with tf.control_dependencies(checks):
        return tf.identity(values)


def _divide_ragged(ids: tf.RaggedTensor, weights: tf.RaggedTensor | None, pooled: bool) -> Bags:
    flat_weights = None
    if weights is not None:
        if weights.ragged_rank != ids.ragged_rank:
            raise ValueError(
                f"The ids have ragged rank {ids.ragged_rank}, so their weights must too. "
                f"Received weights of ragged rank {weights.ragged_rank}."
            )
        splits = list(zip(ids.nested_row_splits, weights.nested_row_splits, strict=True))
        flat_weights = _if_equal(weights.flat_values, splits, "row lengths")
    flat = ids.flat_values

    def per_id(values: tf.Tensor) -> tf.Tensor:
        for row_ids in ids.nested_value_rowids():
            values = tf.gather(values, row_ids)
        return _spread(values, flat)

    if not pooled or flat.shape.rank not in (1, None):
        layout = "last_axis" if pooled else "each"
        return Bags(flat, layout, None, flat_weights, ids.with_flat_values, per_id)

    def reshape(output: tf.Tensor, level: tf.RaggedTensor = ids) -> AnyTensor:
        if level.ragged_rank == 1:
            return output
        return level.with_values(reshape(output, level.values))

    splits = ids.nested_row_splits[-1]
    return Bags(
        flat, "splits", splits, flat_weights, reshape if ids.ragged_rank > 1 else None, per_id
    )


def _divide_sparse(ids: tf.SparseTensor, weights: tf.SparseTensor | None, pooled: bool) -> Bags:
    rank = ids.shape.rank
    if not rank:
        raise ValueError(
            f"Sparse ids need a known rank of at least 1. Received shape {ids.shape}. Give the "
            "tf.SparseTensorSpec a shape, such as [None, None]."
        )
    # Without pooling, each position is a bag, which is empty where the tensor has no entry.
    bag_axes = rank - 1 if pooled and rank > 1 else rank
    sort = kernels.current.get().sparse_bags
    splits, order = sort(ids.indices, ids.dense_shape, bag_axes=bag_axes)
    flat_weights = None
    if weights is not None:
        values = _if_equal(weights.values, [(ids.indices, weights.indices)], "indices")
        # This is a scatter because a gather's gradient is slices, and callers expect a tensor.
        places = tf.math.invert_permutation(order)[:, None]
        flat_weights = tf.scatter_nd(places, values, tf.shape(order, tf.int64))

    splits.set_shape([None if ids.shape[0] is None or bag_axes > 1 else ids.shape[0] + 1])

    def reshape(output: tf.Tensor) -> tf.Tensor:
        shape = tf.concat([ids.dense_shape[:bag_axes], tf.shape(output, tf.int64)[1:]], 0)
        return tf.ensure_shape(tf.reshape(output, shape), ids.shape[:bag_axes] + output.shape[1:])

    def per_id(values: tf.Tensor) -> tf.Tensor:
        return tf.gather(values, tf.gather(ids.indices[:, 0], order))

    values = tf.gather(ids.values, order)
    return Bags(values, "splits", splits, flat_weights, reshape if bag_axes > 1 else None, per_id)
