"""Moves a table's keys, rows and gradients between ranks."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from mxrec._comm.world import joined_world
from mxrec._table.feature import Feature
from mxrec._table.resource import TableResource
from mxrec._tf.in_turn import in_turn
from mxrec._tf.library import ops

# Static mode's buffers are no use beyond this: a lookup then learns the sizes first.
_MOST_FIXED_BYTES = 1 << 30


def all_to_all(
    what: str,
    tables: Sequence[TableResource],
    outgoing: Sequence[tf.Tensor],
    capacity: int | None = None,
) -> list[tf.Tensor]:
    """Takes and returns bytes and their splits. See cc/core/sharding/message_buffer.h."""
    op = f"{what}: {', '.join(dict.fromkeys(table._config.name for table in tables))}"

    def run(data: np.ndarray, splits: np.ndarray) -> list[np.ndarray]:
        incoming = joined_world().all_to_all(op, np.split(data, splits[1:-1]), capacity=capacity)
        return [_joined(incoming), np.cumsum([0, *map(len, incoming)])]

    return in_turn(run, list(outgoing), [tf.uint8, tf.int64])


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    """Aligned to 64 bytes, at which TensorFlow takes an array over without copying it."""
    size = sum(map(len, parts))
    room = np.empty(size + 64, np.uint8)
    start = -room.ctypes.data % 64
    return np.concatenate(parts, out=room[start : start + size])


def _capacity(features: Sequence[Feature], bytes_per_key: Callable[[Feature], int]) -> int | None:
    if not all(feature.send_count for feature in features):
        return None
    size = sum(8 + feature.send_count * bytes_per_key(feature) for feature in features)
    return size if size <= _MOST_FIXED_BYTES else None


def fetch(
    features: Sequence[Feature], keys: list[tf.Tensor], defaults: Any, training: bool
) -> tuple[list[tf.Tensor], tf.Tensor]:
    """Gets the features' rows from their owners. Returns MxrecTableLookup's places and replies."""
    tables = [feature.table for feature in features]
    handles = [table.resource_handle for table in tables]
    *requests, places = ops.mxrec_table_route(
        handles,
        keys,
        pooled=[feature.combiner is not None for feature in features],
        send_counts=[feature.send_count for feature in features],
        ranks=joined_world().size,
    )
    requests = all_to_all("keys", tables, requests, _capacity(features, lambda _: 8))
    anchored = [feature.anchor is not None for feature in features]
    replies = ops.mxrec_table_serve(
        *requests, defaults, handles, anchored=anchored, training=training
    )
    capacity = _capacity(features, lambda feature: 4 * feature.table._config.dim)
    return places, all_to_all("rows", tables, replies, capacity)[0]


def ask_owners(
    what: str, table: TableResource, keys: tf.Tensor, answer: Callable[..., tf.Tensor]
) -> tf.Tensor:
    """What the op `answer` says of each key on the rank that owns it."""
    if table._shards == 1:
        return answer(table.resource_handle, keys)
    flat = tf.reshape(keys, [-1])
    owners = tf.cast(ops.mxrec_key_owners(flat, ranks=table._shards), tf.int32)
    order = tf.argsort(owners, stable=True)
    splits = tf.searchsorted(
        tf.gather(owners, order), tf.range(table._shards + 1), out_type=tf.int64
    )

    def send(words: tf.Tensor, splits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        outgoing = tf.reshape(tf.bitcast(words, tf.uint8), [-1]), 8 * splits
        incoming, splits = all_to_all(what, [table], outgoing)
        return tf.bitcast(tf.reshape(incoming, [-1, 8]), words.dtype), splits // 8

    asked, splits = send(tf.gather(flat, order), splits)
    own = answer(table.resource_handle, asked)
    answers = tf.cast(send(tf.cast(own, tf.float64), splits)[0], own.dtype)
    in_order = tf.gather(answers, tf.math.invert_permutation(order))
    return tf.ensure_shape(tf.reshape(in_order, tf.shape(keys)), keys.shape)


def send_rows(op: str, array: np.ndarray, chosen: Sequence[Any]) -> np.ndarray:
    """Sends `array[chosen[r]]` to each rank r. Returns the rows that arrive, in rank order."""
    if array.dtype == object:
        return _send_strings(op, array, chosen)
    outgoing = [np.ravel(array[rows]).view(np.uint8) for rows in chosen]
    incoming = np.concatenate(joined_world().all_to_all(op, outgoing))
    return incoming.view(array.dtype).reshape(-1, *array.shape[1:])


def _send_strings(op: str, strings: np.ndarray, chosen: Sequence[Any]) -> np.ndarray:
    ends = np.cumsum(send_rows(op, np.array([len(each) for each in strings], np.int64), chosen))
    outgoing = [np.frombuffer(b"".join(strings[rows]), np.uint8) for rows in chosen]
    text = np.concatenate(joined_world().all_to_all(op, outgoing)).tobytes()
    return np.array([text[start:end] for start, end in itertools.pairwise([0, *ends])], object)


def gather_rows(table_name: str, *arrays: np.ndarray) -> list[np.ndarray]:
    """Rank 0 gets every rank's rows of each array, and the others none."""
    chosen = [slice(None if rank == 0 else 0) for rank in range(joined_world().size)]
    return [send_rows(f"export: {table_name}", array, chosen) for array in arrays]
