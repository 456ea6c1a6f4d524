"""`top_k` in stock TensorFlow ops."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from mxrec._table.retrieval import Search

# How many values of rows and scores a search holds at once, unless the queries are very many.
_VALUES_AT_ONCE, _LEAST_ROWS_AT_ONCE = 1 << 21, 64


def top_k(search: Search, keys: Any, rows_at: Callable[[Any], tf.Tensor]) -> list[tf.Tensor]:
    """Returns the best scores, and their places in the sorted `keys`, or -1 where there is none.

    `rows_at` gives the rows at some places. It goes over them in order, and TensorFlow's `top_k`
    prefers the earlier of equal scores, so the lower key comes first, as in a live table.
    """
    size, count = keys.shape[0], tf.shape(search.queries, tf.int64)[0]
    is_sound = tf.reduce_all(tf.math.is_finite(search.queries)) & (search.k > 0)
    is_sound &= tf.equal(tf.size(search.splits, tf.int64), count + 1)
    message = "top_k needs finite queries, a row of `exclude` for each, and a k of at least 1."
    with tf.control_dependencies([tf.debugging.Assert(is_sound, [message])]):
        queries, k = tf.identity(search.queries), tf.identity(search.k)
    nothing = [tf.fill([count, k], -np.inf), tf.fill([count, k], tf.constant(-1, tf.int64))]
    if not size:
        return nothing
    unit = (lambda x: tf.math.l2_normalize(x, 1)) if search.cosine else tf.identity
    queries = unit(queries)
    owners = tf.RaggedTensor.from_row_splits(search.excluded, search.splits).value_rowids()
    places = tf.minimum(tf.searchsorted(keys, search.excluded, out_type=tf.int64), size - 1)
    places = tf.where(tf.equal(tf.gather(keys, places), search.excluded), places, -1)
    step = _VALUES_AT_ONCE // (count + tf.shape(queries, tf.int64)[1])
    step = tf.maximum(step, tf.maximum(k, _LEAST_ROWS_AT_ONCE))

    def add_rows(start: tf.Tensor, best: tf.Tensor, found: tf.Tensor) -> list[tf.Tensor]:
        end = tf.minimum(start + step, size)
        scores = tf.matmul(queries, unit(rows_at(tf.range(start, end))), transpose_b=True)
        pairs = tf.boolean_mask(
            tf.stack([owners, places - start], 1), (places >= start) & (places < end)
        )
        scores = tf.tensor_scatter_nd_update(scores, pairs, tf.fill(tf.shape(pairs)[:1], -np.inf))
        scores = tf.where(tf.math.is_nan(scores), -np.inf, scores)
        best, at = tf.math.top_k(tf.concat([best, scores], 1), tf.cast(k, tf.int32))
        at = tf.cast(at, tf.int64)
        earlier = tf.gather(found, tf.minimum(at, k - 1), batch_dims=1)
        return [end, best, tf.where(at < k, earlier, start + at - k)]

    _, *best = tf.while_loop(
        lambda start, *_: start < size,
        add_rows,
        [tf.constant(0, tf.int64), *nothing],
        [tf.TensorShape(shape) for shape in ([], [None, None], [None, None])],
        parallel_iterations=1,
    )
    return best
