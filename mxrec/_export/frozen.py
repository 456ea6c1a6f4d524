"""A table's rows as ordinary variables, which an export reads with stock ops."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from mxrec._bags.kernels import Kernels
from mxrec._bags.mask import is_none_of
from mxrec._config.table_config import TableConfig
from mxrec._export import perfect_hash, stock_ops
from mxrec._table.feature import Feature

QUANTIZATIONS = (None, "float16", "int8")


class FrozenTable:
    """A read-only table, in which a perfect hash gives each key's record a slot.

    A record is a row of int32 words: the key, the step and centre of an int8 row, and the row's
    values. Stock ops wait for each read of memory in turn, so the record lets one read fetch them
    all. The records are a variable, which is saved beside the graph and so escapes its limit of 2
    GB.
    """

    is_frozen = True

    def __init__(self, config: TableConfig, keys: list[np.ndarray], quantize: str | None) -> None:
        """Creates empty records, and clears `keys` to free memory. `put` must then add each row."""
        self.config, self._quantize, self._finite = config, quantize, True
        self.rowless = np.unique(np.array(config.padding.padding_keys, np.int64))
        for piece in keys:
            self.rowless = np.setdiff1d(self.rowless, piece[np.isin(piece, self.rowless)])
        keys[:] = [np.concatenate([self.rowless, *keys])]
        self._hash = perfect_hash.build(keys.pop())
        self._dtype = tf.as_dtype(quantize or config.storage.row_dtype)
        self._first_word = 4 if quantize == "int8" else 2
        words = self._first_word - (-config.dim * self._dtype.size // 4)
        with tf.device("CPU"):
            self._offsets = tf.Variable(self._hash.offsets, False, name="offsets")
            self._records = tf.Variable(
                tf.zeros([self._hash.slots, words], tf.int32), False, name="records"
            )
        # An unused slot holds the key 0, so a lookup of 0 could find a false match. Its slot
        # therefore starts with another key, which hashes to a different slot.
        first = self._hash.slots_of(np.zeros(1, np.int64))
        self._write(first, np.array([[len(self._hash.offsets)]], np.int64))

    def put(self, keys: np.ndarray, rows: np.ndarray) -> None:
        """Stores the keys' rows. Call it also for the `rowless` padding keys, with their values."""
        if not len(keys):
            return
        parts = [keys[:, None]]
        self._finite &= bool(np.isfinite(rows).all())
        if self._quantize:
            rows = rows.astype(np.float32, copy=False)
            self._check_range(rows, self._quantize)
        if self._quantize == "int8":
            rows, ranges = _to_int8(rows)
            parts.append(ranges)
        parts.append(rows.astype(self._dtype.as_numpy_dtype, copy=False))
        self._write(self._hash.slots_of(keys), *parts)

    def free(self) -> None:
        """Gives the memory back now. TensorFlow's graphs keep the variables until a collection."""
        del self._hash
        for variable in self._offsets, self._records:
            tf.raw_ops.AssignVariableOp(resource=variable.handle, value=tf.zeros(0, variable.dtype))

    def _write(self, slots: np.ndarray, *parts: np.ndarray) -> None:
        records, start = np.zeros((len(slots), self._records.shape[1]), np.int32), 0
        for part in parts:
            data = np.ascontiguousarray(part).view(np.uint8)
            records.view(np.uint8)[:, start : (start := start + data.shape[1])] = data
        with tf.device("CPU"):
            self._records.scatter_update(tf.IndexedSlices(records, slots))

    def _check_range(self, rows: np.ndarray, quantize: str) -> None:
        largest = np.abs(rows).max()
        if not largest <= np.finfo(np.float16 if quantize == "float16" else np.float32).max:
            raise ValueError(
                f"Table '{self.config.name}' holds the value {largest}, which "
                f"quantize={quantize!r} cannot store. Leave `quantize` out."
            )

    def _find(self, keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the record in the slot of each of the 1-D keys, and whether it holds that key."""
        count = self._hash.slots
        offsets = tf.gather(self._offsets, keys % self._offsets.shape[0])
        records = tf.gather(self._records, (keys % count + tf.cast(offsets, tf.int64)) % count)
        return records, tf.equal(tf.bitcast(records[:, :2], tf.int64), keys)

    def contains(self, keys: tf.Tensor) -> tf.Tensor:
        found = tf.reshape(self._find(tf.reshape(keys, [-1]))[1], tf.shape(keys))
        return found & is_none_of(keys, self.rowless.tolist())

    @staticmethod
    def look_up(features: Sequence[Feature], keys: list[Any], *_: Any) -> list[tf.Tensor]:
        return [each.table._reduce(each, own) for each, own in zip(features, keys, strict=True)]

    def _reduce(self, feature: Feature, keys: tf.Tensor) -> tf.Tensor:
        """Looks up one feature. It reduces whole records and then slices, which copies less."""
        config, keys, kept = self.config, tf.reshape(keys, [-1]), None
        records, present = self._find(keys)
        first = self._first_word * 4 // self._dtype.size
        columns = records.shape[1] * 4 // self._dtype.size
        rows = tf.cast(tf.reshape(tf.bitcast(records, self._dtype), [-1, columns]), tf.float32)
        if self._quantize == "int8":
            step, centre = (tf.bitcast(records[:, i : i + 1], tf.float32) for i in (2, 3))
            rows = rows * step + centre
        default = feature.default_row()
        # A missing row can be zeroed by multiplying it by 0, but only if every value is finite.
        finite = self._finite and not tf.is_tensor(default) and np.isfinite(default).all()
        if not finite or default.any():
            default = tf.pad(default, [[first, columns - first - config.dim]])
            rows, present = tf.where(present[:, None], rows, default), None
        no_id = [] if config.padding.padding_idx is None else [config.padding.padding_idx]
        if unread := config.padding.keys if feature.combiner else no_id:
            kept = is_none_of(keys, sorted(unread))
            if not finite:
                rows = tf.where(kept[:, None], rows, 0)
        mode = feature.combiner or "sum"
        output = stock_ops.reduce_rows(rows, feature.bags, mode, kept, present)
        return output[..., first : first + config.dim]


class StockKernels(Kernels):
    """The kernels that an export uses while it traces. They use only stock TensorFlow ops."""

    sparse_bags = staticmethod(stock_ops.sparse_bags)
    reduce_matrix = staticmethod(stock_ops.reduce_matrix)

    def __init__(self, tables: Mapping[Any, FrozenTable]) -> None:
        self._tables = tables

    def table(self, table: Any) -> FrozenTable:
        if table not in self._tables:
            raise ValueError(
                f"The model looks up table '{table.name}', whose layer is not one of its own. "
                "Store the layer in an attribute of the model."
            )
        return self._tables[table]


def _to_int8(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Maps each row to -127..127. Returns those levels, and each row's step and centre."""
    low, high = rows.min(1, keepdims=True) / 2, rows.max(1, keepdims=True) / 2
    centre, step = low + high, (high - low) / 127
    levels = np.divide(rows - centre, step, out=np.zeros_like(rows), where=step > 0)
    return np.clip(np.rint(levels), -127, 127), np.hstack([step, centre])
