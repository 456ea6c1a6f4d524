"""Bag reductions written in stock TensorFlow ops, for a model that will be served without mxrec."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from mxrec._bags.ids import Bags
from mxrec._bags.matrix_bag import Reduction

# As in cc/core/kernels/long_sums.h.
_LONG_SUM, _SUM_BLOCK = 4096, 256


def reduce_matrix(reduction: Reduction) -> tf.Tensor:
    matrix, indices = reduction.weight, tf.reshape(tf.cast(reduction.bags.ids, tf.int64), [-1])
    rows, kept = tf.cast(tf.gather(matrix, indices), reduction.sum_dtype), None
    for index in reduction.padding:
        kept = tf.not_equal(indices, index % tf.shape(matrix, tf.int64)[0])
        rows = tf.where(kept[:, None], rows, 0)
    return tf.cast(reduce_rows(rows, reduction.bags, reduction.mode, kept), matrix.dtype)


def reduce_rows(
    rows: tf.Tensor, bags: Bags, mode: str, kept: Any = None, present: Any = None
) -> tf.Tensor:
    """Reduces `rows`, which is [ids, dim], to one row for each bag.

    Ids that are not `kept` are left out, and ids that are not `present` read zeros. The rows of
    both must still be finite. A mask of None selects all ids.
    """
    group = _Grid(bags) if bags.offsets is None else _Segments(bags, kept)
    weights = tf.ones(tf.shape(rows, tf.int64)[:1], rows.dtype)
    if bags.weights is not None:
        weights = tf.reshape(tf.cast(bags.weights, rows.dtype), tf.shape(weights))
    if kept is not None:
        weights = tf.where(kept, weights, 0)
    if mode == "max":
        if present is not None:
            rows = tf.where(present[:, None], rows, 0)
        if kept is not None:
            rows = tf.where(kept[:, None], rows, tf.constant(-math.inf, rows.dtype))
        output = tf.where(group.sum(weights[:, None]) > 0, group.max(rows), 0)
    else:
        factors = weights if present is None else weights * tf.cast(present, rows.dtype)
        output = group.sum(rows, factors)
    if mode == "mean":
        output = tf.math.divide_no_nan(output, group.sum(weights[:, None]))
    elif mode == "sqrtn":
        output = tf.math.divide_no_nan(output, tf.sqrt(group.sum(tf.square(weights)[:, None])))
    output = tf.reshape(output, tf.concat([group.shape, tf.shape(rows, tf.int64)[1:]], 0))
    return tf.ensure_shape(output, group.static.concatenate(rows.shape[1:]))


class _Grid:
    """Reduces bags that all have one width. `max` and `sum` take [ids, n] and give [bags, n]."""

    def __init__(self, bags: Bags) -> None:
        self.shape, self.static = tf.shape(bags.ids, tf.int64), bags.ids.shape
        self._width: Any = 1
        if bags.layout != "each" and self.static.rank not in (0, 1):
            axes = tf.maximum(tf.size(self.shape) - 1, 1)
            self.shape, self._width = self.shape[:axes], tf.reduce_prod(self.shape[axes:])
            if self.static.rank is not None:
                self.static, width = self.static[:-1], self.static[-1]
                self._width = self._width if width is None else width
        self._count = tf.reduce_prod(self.shape)

    def _by_bag(self, terms: tf.Tensor) -> tf.Tensor:
        return tf.reshape(terms, [self._count, self._width, tf.shape(terms, tf.int64)[1]])

    def max(self, terms: tf.Tensor) -> tf.Tensor:
        return tf.reduce_max(self._by_bag(terms), 1)

    def sum(self, terms: tf.Tensor, factors: Any = None) -> tf.Tensor:
        """Sums each bag's rows times their factors. A long bag's blocks are added in float64."""
        width, is_known = self._width, not tf.is_tensor(self._width)
        if is_known and width == 1:
            return terms if factors is None else terms * factors[:, None]
        grids = [
            self._by_bag(terms),
            *([] if factors is None else [self._by_bag(factors[:, None])]),
        ]

        def add_up(terms: tf.Tensor, factors: Any = None) -> tf.Tensor:
            if factors is None:
                return tf.reduce_sum(terms, -2)
            return tf.matmul(factors[..., None, :, 0], terms)[..., 0, :]

        if is_known and width <= _LONG_SUM:
            return add_up(*grids)
        width = tf.cast(width, tf.int64)
        block = tf.where(width > _LONG_SUM, tf.constant(_SUM_BLOCK, tf.int64), tf.maximum(width, 1))

        def in_blocks(grid: tf.Tensor) -> tf.Tensor:
            shape = [self._count, -(-width // block), block, tf.shape(grid, tf.int64)[2]]
            return tf.reshape(tf.pad(grid, [[0, 0], [0, -width % block], [0, 0]]), shape)

        sums = tf.cast(add_up(*map(in_blocks, grids)), tf.float64)
        return tf.cast(tf.reduce_sum(sums, 1), terms.dtype)


class _Segments:
    """Reduces bags that are given by offsets. It has the same methods as `_Grid`."""

    def __init__(self, bags: Bags, kept: tf.Tensor | None) -> None:
        ids, splits = tf.reshape(bags.ids, [-1]), tf.cast(bags.offsets, tf.int64)
        if bags.layout == "starts":
            splits = tf.concat([splits, [tf.size(ids, tf.int64)]], 0)
        self.shape, self.static = tf.shape(splits, tf.int64) - 1, tf.TensorShape([None])
        bag_of = tf.RaggedTensor.from_row_splits(ids, splits).value_rowids()
        # TensorFlow's segment ops drop the entries of a negative segment.
        self._bag_of = bag_of if kept is None else tf.where(kept, bag_of, -1)
        self._add_up = _in_blocks(self._bag_of, self.shape[0])

    def sum(self, terms: tf.Tensor, factors: Any = None) -> tf.Tensor:
        return self._add_up(terms if factors is None else terms * factors[:, None])

    def max(self, terms: tf.Tensor) -> tf.Tensor:
        return tf.math.unsorted_segment_max(terms, self._bag_of, self.shape[0])


def _in_blocks(bag_of: tf.Tensor, count: tf.Tensor) -> Callable[[tf.Tensor], tf.Tensor]:
    """Returns a function that sums rows by bag.

    It sums a long bag in blocks, which it adds in float64, and a short bag as one block.

    `bag_of` must be sorted, except for the -1 of an id that is left out.
    """
    kept = bag_of >= 0
    sizes = tf.math.unsorted_segment_sum(tf.ones_like(bag_of), bag_of, tf.maximum(count, 1))
    is_long = kept & (tf.gather(sizes, tf.maximum(bag_of, 0)) > _LONG_SUM)
    cuts = tf.cumsum(tf.cast(is_long, tf.int64)) // _SUM_BLOCK
    block_of = tf.where(kept, bag_of + cuts, -1)
    blocks = count + tf.reduce_sum(cuts[-1:])
    # An empty block's maximum is the lowest integer, so the segment sum drops that block too.
    bag_of_block = tf.math.unsorted_segment_max(bag_of, block_of, blocks)

    def add_up(terms: tf.Tensor) -> tf.Tensor:
        sums = tf.cast(tf.math.unsorted_segment_sum(terms, block_of, blocks), tf.float64)
        return tf.cast(tf.math.unsorted_segment_sum(sums, bag_of_block, count), terms.dtype)

    return add_up


def sparse_bags(indices: tf.Tensor, shape: tf.Tensor, bag_axes: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Computes what MxrecSparseBags does, with stock ops."""
    message = "The sparse ids have indices outside their dense_shape."
    inside = tf.debugging.Assert(tf.reduce_all((indices >= 0) & (indices < shape)), [message])
    with tf.control_dependencies([inside]):
        bag_of = indices[:, 0]
    for axis in range(1, bag_axes):
        bag_of = bag_of * shape[axis] + indices[:, axis]
    order = tf.cast(tf.argsort(bag_of, stable=True), tf.int64)
    bags = tf.range(tf.reduce_prod(shape[:bag_axes]) + 1)
    return tf.searchsorted(tf.gather(bag_of, order), bags, out_type=tf.int64), order
