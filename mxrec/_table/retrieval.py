"""Checks and shapes the arguments of `top_k` and `random_keys`, for any kind of table."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from mxrec._bags.ids import as_keys
from mxrec._base import arguments
from mxrec._config.table_config import TableConfig

# These are as in cc/core/table/table_types.h.
NO_KEY, _MOST_POWER = -1, 4
# A request to a server may set the number of queries, or even k.
_MOST_EXPORTED_RESULTS = 2**25


@dataclasses.dataclass(frozen=True)
class Search:
    queries: tf.Tensor  # float32 [count, dim]
    k: tf.Tensor
    excluded: tf.Tensor  # each query's keys to leave out, end to end
    splits: tf.Tensor  # where each query's start
    cosine: bool
    strings: bool


def wants_strings(config: TableConfig, strings: Any) -> bool:
    if arguments.boolean("strings", strings) and not config.storage.keep_strings:
        raise ValueError(
            f"Table '{config.name}' has only the hashes of its ids. Create its layer with "
            "keep_strings=True, or leave strings=True out for the hashes."
        )
    return strings


def strings_lacking(name: str, count: int) -> ValueError:
    return ValueError(
        f"The model reads table '{name}' with strings=True, but {count:,} of its keys came as "
        "integers or from a save without strings. Assign them by their strings, or remove them."
    )


def size_argument(name: str, value: Any, low: int) -> tf.Tensor:
    """A tensor's value is checked by the op."""
    is_tensor = tf.is_tensor(value) and value.dtype.is_integer
    return tf.cast(value if is_tensor else np.int64(arguments.integer(name, value, low)), tf.int64)


def power_argument(config: TableConfig, power: Any) -> Any:
    if tf.is_tensor(power):
        return tf.cast(power, tf.float64)
    if arguments.finite_number("power", power, 0) > _MOST_POWER:
        raise ValueError(f"`power` must be from 0 to {_MOST_POWER}. Received: power={power!r}")
    if power and config.storage.scoring != "lfu":
        raise ValueError(
            f"Table '{config.name}' does not count its keys, which a `power` needs. Create its "
            "layer with count_keys=True."
        )
    return np.float64(power)


def top_k(
    table: Any, queries: Any, k: Any, exclude: Any, strings: Any, cosine: Any
) -> tuple[tf.Tensor, tf.Tensor]:
    """`table` is a TableCore or an export's table, and `exclude` is None or checked ids."""
    config = table.config
    if not (isinstance(queries, tf.Tensor) and queries.shape[-1:].is_compatible_with([config.dim])):
        raise ValueError(
            f"The queries for table '{config.name}' must be a dense tensor whose last axis has "
            f"dim={config.dim} numbers. Received: {type(queries).__name__} {queries.shape}"
        )
    shape, width = tf.shape(queries, tf.int64), size_argument("k", k, 1)
    count = tf.reduce_prod(shape[:-1])
    flat = tf.reshape(tf.cast(queries, tf.float32), [count, shape[-1]])
    if table.is_frozen:
        fits = width <= _MOST_EXPORTED_RESULTS // tf.maximum(count, 1)
        message = f"An export's top_k gives at most {_MOST_EXPORTED_RESULTS:,} keys in a call."
        with tf.control_dependencies([tf.debugging.Assert(fits, [message])]):
            width = tf.identity(width)
    search = Search(
        flat,
        width,
        *_exclusions(exclude, queries, count),
        arguments.boolean("cosine", cosine),
        wants_strings(config, strings),
    )
    static = queries.shape[:-1].concatenate([None if tf.is_tensor(k) else k])
    scores, keys = (
        tf.ensure_shape(tf.reshape(each, tf.concat([shape[:-1], [width]], 0)), static)
        for each in table.top_k(search)
    )
    return scores, keys


def _exclusions(exclude: Any, queries: tf.Tensor, count: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    if exclude is None:
        return tf.zeros(0, tf.int64), tf.zeros([count + 1], tf.int64)
    ranks = exclude.shape.rank, queries.shape.rank
    is_dense = isinstance(exclude, tf.Tensor)
    if None not in ranks and (ranks[0] != ranks[1] or not (is_dense or ranks[0] == 2)):
        raise ValueError(
            f"`exclude` must have a row of keys for each query, and only [batch, dim] queries "
            f"take ragged rows. Received {exclude.shape} for queries of {queries.shape}."
        )
    if isinstance(exclude, tf.SparseTensor):
        exclude = tf.sparse.reorder(exclude)
        parts = exclude.values, exclude.indices[:, 0], exclude.dense_shape[0]
        exclude = tf.RaggedTensor.from_value_rowids(*parts)
    if not is_dense:
        return as_keys(exclude.values), tf.cast(exclude.row_splits, tf.int64)
    shape = tf.shape(exclude, tf.int64)
    return as_keys(tf.reshape(exclude, [-1])), tf.range(tf.reduce_prod(shape[:-1]) + 1) * shape[-1]
