"""Moves a table's keys and rows between ranks."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from mxrec._comm.world import joined_world
from mxrec._table.resource import TableResource
from mxrec._tf.in_turn import numpy_in_turn
from mxrec._tf.library import ops


def ask_owners(
    op: str, table: TableResource, keys: tf.Tensor, answer: Callable[..., tf.Tensor]
) -> tf.Tensor:
    """Runs the op `answer` for each key on the rank that owns it."""
    flat = tf.reshape(keys, [-1])
    owners = ops.mxrec_key_owners(flat, ranks=table.shards)
    order = tf.argsort(owners, stable=True)
    splits = tf.searchsorted(tf.gather(owners, order), tf.range(table.shards), out_type=tf.int64)

    def send(items: np.ndarray, starts: np.ndarray) -> list[np.ndarray]:
        outgoing = [part.view(np.uint8) for part in np.split(items, starts[1:])]
        incoming = [part.view(items.dtype) for part in joined_world().all_to_all(op, outgoing)]
        return [np.concatenate(incoming), np.cumsum([0, *map(len, incoming[:-1])])]

    asked, splits = numpy_in_turn(send, [tf.gather(flat, order), splits], [tf.int64, tf.int64])
    own = answer(table.handle, asked)
    answers, _ = numpy_in_turn(send, [own, splits], [own.dtype, tf.int64])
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
    """Sends every rank's rows of each array to rank 0. The other ranks get empty arrays."""
    chosen = [slice(None if rank == 0 else 0) for rank in range(joined_world().size)]
    return [send_rows(f"export: {table_name}", array, chosen) for array in arrays]
