"""Bag reductions written in stock TensorFlow ops, for a model that will be served without mxrec."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from mxrec._bags.bags import Bags

# As in cc/core/kernels/long_sums.h.
_LONG_SUM, _SUM_BLOCK = 4096, 256

_required = contextvars.ContextVar("stock ops required", default=False)


@contextlib.contextmanager
def required() -> Iterator[None]:
    """Within it, this thread's lookups and bags use no op of mxrec's."""
    token = _required.set(True)
    try:
        yield
    finally:
        _required.reset(token)


def are_required() -> bool:
    return _required.get()


def reduce_matrix(
    matrix: Any, bags: Bags, mode: str, padding: list[int], dtype: tf.DType
) -> tf.Tensor:
    indices = tf.reshape(tf.cast(bags.ids, tf.int64), [-1])
    kept = tf.ones_like(indices, tf.bool)
    for index in padding:
        kept = tf.not_equal(indices, index % tf.shape(matrix, tf.int64)[0])
    return reduce_rows(tf.cast(tf.gather(matrix, indices), dtype), kept, bags, mode)


def reduce_rows(rows: tf.Tensor, kept: tf.Tensor, bags: Bags, mode: str) -> tf.Tensor:
    """`rows` is [ids, dim]. Those that are not `kept` are left out."""
    ids, shape, static = tf.size(kept, tf.int64), tf.shape(bags.ids, tf.int64), bags.ids.shape
    width = None  # of a bag, where it is known
    if bags.offsets is not None:
        splits = tf.cast(bags.offsets, tf.int64)
        if bags.layout == "starts":
            splits = tf.concat([splits, [ids]], 0)
        bag_of = tf.RaggedTensor.from_row_splits(kept, splits).value_rowids()
        shape, static = tf.shape(splits, tf.int64) - 1, tf.TensorShape([None])
    elif bags.layout == "each" or static.rank in (0, 1):
        bag_of, width = tf.range(ids), 1
    else:
        shape = shape[: tf.maximum(tf.size(shape) - 1, 1)]
        if static.rank is not None:
            static, width = static[:-1], static[-1]
        bag_of = tf.range(ids) // tf.maximum(ids // tf.maximum(tf.reduce_prod(shape), 1), 1)
    # TensorFlow's segment ops drop the entries of a negative segment.
    bag_of, count = tf.where(kept, bag_of, -1), tf.reduce_prod(shape)
    add_up = (
        _in_blocks(bag_of, count)
        if mode != "max" and (width is None or width > _LONG_SUM)
        else functools.partial(tf.math.unsorted_segment_sum, segment_ids=bag_of, num_segments=count)
    )
    weights = tf.ones_like(kept, rows.dtype)
    if bags.weights is not None:
        weights = tf.reshape(tf.cast(bags.weights, rows.dtype), tf.shape(kept))
    total = add_up(weights**2 if mode == "sqrtn" else weights)
    if mode == "max":
        output = tf.where(total[:, None] > 0, tf.math.unsorted_segment_max(rows, bag_of, count), 0)
    else:
        output = add_up(rows * weights[:, None])
    if mode in ("mean", "sqrtn"):
        output = tf.math.divide_no_nan(
            output, (total if mode == "mean" else tf.sqrt(total))[:, None]
        )
    output = tf.reshape(output, tf.concat([shape, tf.shape(rows, tf.int64)[1:]], 0))
    return tf.ensure_shape(output, static.concatenate(rows.shape[1:]))


def _in_blocks(bag_of: tf.Tensor, count: tf.Tensor) -> Callable[[tf.Tensor], tf.Tensor]:
    """Sums by bag: a long one in blocks that are added in float64, and a short one as one block.

    `bag_of` never falls, but for the -1 of an id that is left out.
    """
    kept = bag_of >= 0
    sizes = tf.math.unsorted_segment_sum(tf.ones_like(bag_of), bag_of, tf.maximum(count, 1))
    is_long = kept & (tf.gather(sizes, tf.maximum(bag_of, 0)) > _LONG_SUM)
    cuts = tf.cumsum(tf.cast(is_long, tf.int64)) // _SUM_BLOCK
    block_of = tf.where(kept, bag_of + cuts, -1)
    blocks = count + tf.reduce_sum(cuts[-1:])
    # An empty block gets the lowest integer, so it is dropped too.
    bag_of_block = tf.math.unsorted_segment_max(bag_of, block_of, blocks)

    def add_up(terms: tf.Tensor) -> tf.Tensor:
        sums = tf.cast(tf.math.unsorted_segment_sum(terms, block_of, blocks), tf.float64)
        return tf.cast(tf.math.unsorted_segment_sum(sums, bag_of_block, count), terms.dtype)

    return add_up


def sparse_bags(indices: tf.Tensor, shape: tf.Tensor, bag_axes: int) -> tuple[tf.Tensor, tf.Tensor]:
    """The twin of MxrecSparseBags."""
    message = "The sparse ids have indices outside their dense_shape."
    inside = tf.debugging.Assert(tf.reduce_all((indices >= 0) & (indices < shape)), [message])
    with tf.control_dependencies([inside]):
        bag_of = indices[:, 0]
    for axis in range(1, bag_axes):
        bag_of = bag_of * shape[axis] + indices[:, axis]
    order = tf.cast(tf.argsort(bag_of, stable=True), tf.int64)
    bags = tf.range(tf.reduce_prod(shape[:bag_axes]) + 1)
    return tf.searchsorted(tf.gather(bag_of, order), bags, out_type=tf.int64), order
