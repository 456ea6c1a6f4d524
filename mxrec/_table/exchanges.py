"""The exchanges of a lookup and of a step, as TensorFlow ops."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from mxrec._comm import world as _world
from mxrec._tf import keras_internals as _internals
from mxrec._tf.library import ops

if TYPE_CHECKING:
    from mxrec._table.lookup import Feature
    from mxrec._table.table import Table

# Static mode's buffers are no use beyond this: a lookup then learns the sizes first.
_MOST_FIXED_BYTES = 1 << 30


def world() -> _world.World:
    current = _world.current()
    assert current is not None
    return current


@functools.cache
def _turn() -> tf.Variable:
    with _internals.creating_state():
        return tf.Variable(0, trainable=False, dtype=tf.int64, name="mxrec_exchanges")


def in_turn(
    function: Callable[..., Sequence[Any]], inputs: list[Any], dtypes: list[Any]
) -> list[Any]:
    """Runs a NumPy function that talks to other ranks.

    Each such call reads one variable and then writes it. TensorFlow keeps a variable's accesses in
    program order, through nested functions and control flow too, so every rank has one order of
    exchanges however its threads are scheduled.
    """

    def run(turn: np.ndarray, *arrays: np.ndarray) -> list[Any]:
        return [turn + 1, *function(*arrays)]

    with tf.device("CPU"):
        turn, *outputs = tf.nest.flatten(
            tf.numpy_function(run, [_turn().read_value(), *inputs], [tf.int64, *dtypes])
        )
        _turn().assign(turn, read_value=False)
    return outputs


def _name(op: str, tables: Sequence["Table"]) -> str:
    return f"{op}: {', '.join(dict.fromkeys(table._config.name for table in tables))}"


def _post(op: str, mail: Sequence[tf.Tensor], capacity: int | None = None) -> list[tf.Tensor]:
    """Delivers mail. See cc/core/mail.h."""

    def deliver(data: np.ndarray, splits: np.ndarray) -> list[np.ndarray]:
        incoming = world().exchange(op, np.split(data, splits[1:-1]), capacity=capacity)
        return [_joined(incoming), np.cumsum([0, *map(len, incoming)])]

    return in_turn(deliver, list(mail), [tf.uint8, tf.int64])


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    """Aligned to 64 bytes, at which TensorFlow takes an array over without copying it."""
    size = sum(map(len, parts))
    room = np.empty(size + 64, np.uint8)
    start = -room.ctypes.data % 64
    return np.concatenate(parts, out=room[start : start + size])


def _capacity(
    features: Sequence["Feature"], bytes_per_key: Callable[["Feature"], int]
) -> int | None:
    if not all(feature.send_count for feature in features):
        return None
    size = sum(8 + feature.send_count * bytes_per_key(feature) for feature in features)
    return size if size <= _MOST_FIXED_BYTES else None


def fetch(
    features: Sequence["Feature"], keys: list[tf.Tensor], defaults: Any, training: bool
) -> tuple[list[tf.Tensor], tf.Tensor]:
    """Gets the features' rows from their owners. Returns MxrecTableLookup's places and replies."""
    tables = [feature.table for feature in features]
    handles = [table.resource_handle for table in tables]
    *requests, places = ops.mxrec_table_route(
        handles,
        keys,
        pooled=[feature.combiner is not None for feature in features],
        send_counts=[feature.send_count for feature in features],
        ranks=world().size,
    )
    requests = _post(_name("keys", tables), requests, _capacity(features, lambda _: 8))
    anchored = [feature.anchor is not None for feature in features]
    replies = ops.mxrec_table_serve(
        *requests, defaults, handles, anchored=anchored, training=training
    )
    capacity = _capacity(features, lambda feature: 4 * feature.table._config.dim)
    return places, _post(_name("rows", tables), replies, capacity)[0]


def step(
    tables: Sequence["Table"], rates: list[tf.Tensor], decays: list[bool], arguments: dict[str, Any]
) -> None:
    """`arguments` are those that MxrecTableSendGradients shares with MxrecTableStep."""
    replicated = [table._shards == 1 for table in tables]
    mail = ops.mxrec_table_send_gradients(replicated=replicated, ranks=world().size, **arguments)
    mail = _post(_name("gradients", tables), mail)
    ops.mxrec_table_apply_gradients(*mail, arguments["tables"], rates, decays=decays)


def send_rows(op: str, array: np.ndarray, chosen: Sequence[Any]) -> np.ndarray:
    """Sends `array[chosen[r]]` to each rank r. Returns the rows that arrive, in rank order."""
    outgoing = [np.ravel(array[rows]).view(np.uint8) for rows in chosen]
    incoming = np.concatenate(world().exchange(op, outgoing))
    return incoming.view(array.dtype).reshape(-1, *array.shape[1:])


def gather_rows(table_name: str, *arrays: np.ndarray) -> list[np.ndarray]:
    """Rank 0 gets every rank's rows of each array, and the others none."""
    chosen = [slice(None if rank == 0 else 0) for rank in range(world().size)]
    return [send_rows(f"export: {table_name}", array, chosen) for array in arrays]
