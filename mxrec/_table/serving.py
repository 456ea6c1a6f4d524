"""A table's rows as ordinary variables, which an export reads with stock ops."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from mxrec._bags import stock_ops
from mxrec._bags.mask import is_none_of
from mxrec._config.table_config import TableConfig
from mxrec._table.feature import Feature
from mxrec._table.resource import TableResource

QUANTIZATIONS = (None, "float16", "int8")

_CHUNK_VALUES = 1 << 22


class ServingTable:
    """Keys are sorted and found by binary search.

    Variables are saved beside the graph and not in it, so they escape its limit of 2 GB.
    """

    def __init__(
        self,
        config: TableConfig,
        keys: np.ndarray,
        values: np.ndarray,
        initial: np.ndarray,
        quantize: str | None,
    ) -> None:
        """`initial` is what each padding key reads if it has no row."""
        self._config = config
        padding = np.array(config.padding_keys, np.int64)
        absent = ~np.isin(padding, keys)
        self._rowless = sorted(padding[absent].tolist())
        if self._rowless:
            keys, values = np.append(keys, padding[absent]), np.vstack([values, initial[absent]])
        self._size = len(keys)
        order = np.argsort(keys)
        # A last, spare entry is where the search for a key beyond all others ends.
        stored = np.zeros(
            (self._size + 1, config.dim), tf.as_dtype(quantize or config.row_dtype).as_numpy_dtype
        )
        ranges = np.zeros((len(stored) if quantize == "int8" else 0, 2), np.float32)
        step = 1 + _CHUNK_VALUES // config.dim
        for start in range(0, self._size, step):
            part = slice(start, min(start + step, self._size))
            rows = values[order[part]]
            if quantize:
                self._check_range(rows, quantize)
            if quantize == "int8":
                rows, ranges[part] = _to_int8(rows)
            stored[part] = rows
        with tf.device("CPU"):
            self._keys = tf.Variable(np.append(keys[order], 0), False, name="keys")
            self._values = tf.Variable(stored, False, name="values")
            self._ranges = tf.Variable(ranges, False, name="ranges") if len(ranges) else None

    def _check_range(self, rows: np.ndarray, quantize: str) -> None:
        largest = np.abs(rows).max()
        if not largest <= np.finfo(np.float16 if quantize == "float16" else np.float32).max:
            raise ValueError(
                f"Table '{self._config.name}' holds the value {largest}, which "
                f"quantize={quantize!r} cannot store. Leave `quantize` out."
            )

    def _find(self, keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """For 1-D keys: a place for each, and whether it is the key's own."""
        known = tf.convert_to_tensor(self._keys)
        places = tf.searchsorted(known[: self._size], keys, out_type=tf.int64)
        return places, (places < self._size) & tf.equal(tf.gather(known, places), keys)

    def contains(self, keys: tf.Tensor) -> tf.Tensor:
        found = tf.reshape(self._find(tf.reshape(keys, [-1]))[1], tf.shape(keys))
        return found & is_none_of(keys, self._rowless)

    def read(self, keys: tf.Tensor, default_row: Any, pooled: bool) -> tuple[tf.Tensor, tf.Tensor]:
        """For 1-D keys: their rows, and whether each is read at all."""
        places, found = self._find(keys)
        rows = tf.cast(tf.gather(self._values, places), tf.float32)
        if self._ranges is not None:
            ranges = tf.gather(self._ranges, places)
            rows = rows * ranges[:, :1] + ranges[:, 1:]
        config = self._config
        unread = [] if config.padding_idx is None else [config.padding_idx]
        kept = is_none_of(keys, sorted(config.padding if pooled else unread))
        return tf.where(found[:, None], rows, default_row), kept


_replacements: contextvars.ContextVar[Mapping[TableResource, ServingTable]] = (
    contextvars.ContextVar("serving tables")
)


@contextlib.contextmanager
def replacing(tables: Mapping[TableResource, ServingTable]) -> Iterator[None]:
    """Within it, this thread's lookups read the serving tables and use no op of mxrec's."""
    token = _replacements.set(tables)
    try:
        with stock_ops.required():
            yield
    finally:
        _replacements.reset(token)


def replacement_of(table: TableResource) -> ServingTable:
    if (found := _replacements.get().get(table)) is None:
        raise ValueError(
            f"The model looks up table '{table._config.name}', whose layer is not one of its own. "
            "Store the layer in an attribute of the model."
        )
    return found


def look_up(feature: Feature, keys: tf.Tensor) -> tf.Tensor:
    table = replacement_of(feature.table)
    pooled = feature.combiner is not None
    rows, kept = table.read(tf.reshape(keys, [-1]), feature.default_row(), pooled)
    return stock_ops.reduce_rows(rows, kept, feature.bags, feature.combiner or "sum")


def _to_int8(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Spreads each row over -127 to 127. Returns that, and each row's step and centre."""
    low, high = rows.min(1, keepdims=True) / 2, rows.max(1, keepdims=True) / 2
    centre, step = low + high, (high - low) / 127
    levels = np.divide(rows - centre, step, out=np.zeros_like(rows), where=step > 0)
    return np.clip(np.rint(levels), -127, 127), np.hstack([step, centre])
