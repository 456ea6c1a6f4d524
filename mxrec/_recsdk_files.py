"""Reads a table that Ascend RecSDK saved."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf

from mxrec import _files
from mxrec._library import ops

if TYPE_CHECKING:
    from mxrec._table import Table

_CHUNK_BYTES = 8 << 20


def import_into(table: "Table", directory: str | os.PathLike[str]) -> None:
    chunks = _read(directory, table._config.name, table._config.dim)
    staged = table._copy(table._config)
    for keys, values in chunks:
        own = table._owns(keys)
        ops.mxrec_table_assign(staged.resource_handle, keys[own], values[own])
    table._adopt(staged)


def _read(
    directory: str | os.PathLike[str], table_name: str, dim: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Checks the files' sizes at once, and then gives keys and rows a chunk at a time."""
    folder = _files.path_of(directory)
    keys, (count, _) = _checked(folder, "key", fields=2, item_bytes=8)
    values, (rows, saved_dim, _) = _checked(folder, "embedding", fields=3, item_bytes=4)
    if rows != count:
        raise _files.damaged(values, f"has {rows} rows, but {keys} has {count} keys")
    if saved_dim != dim:
        raise ValueError(
            f"Table '{table_name}' has dim={dim}, but {values} has dim={saved_dim}. Create the "
            "layer with the saved dim."
        )
    return _chunks(keys, values, count, dim)


def _checked(folder: str, name: str, fields: int, item_bytes: int) -> tuple[str, list[int]]:
    """The data file's path, and its attributes: its shape, and then the bytes of an item."""
    path, data = (os.path.join(folder, name, f"slice.{kind}") for kind in ("attribute", "data"))
    if (size := _files.required(path).bytes) != 8 * fields:
        raise _files.damaged(
            path, f"has {size} bytes, where {fields} int64 values take {8 * fields}"
        )
    with tf.io.gfile.GFile(path, "rb") as file:
        attributes = np.frombuffer(file.read(), "<i8").tolist()
    if attributes[-1] != item_bytes or min(attributes) < 0:
        raise _files.damaged(path, f"holds {attributes}, not a shape followed by {item_bytes}")
    if (size := _files.required(data).bytes) != np.prod(attributes, dtype=object):
        raise _files.damaged(data, f"has {size} bytes, but {path} gives the sizes {attributes}")
    return data, attributes


def _chunks(
    keys: str, values: str, count: int, dim: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    step = _CHUNK_BYTES // (8 + 4 * dim)
    with tf.io.gfile.GFile(keys, "rb") as key_file, tf.io.gfile.GFile(values, "rb") as value_file:
        for start in range(0, count, step):
            rows = min(step, count - start)
            yield (
                np.frombuffer(key_file.read(8 * rows), "<i8"),
                np.frombuffer(value_file.read(4 * dim * rows), "<f4").reshape(rows, dim),
            )
