"""A table's rows as ordinary variables, which an export reads with stock ops."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from mxrec._bags.kernels import ExportedTables
from mxrec._bags.mask import is_none_of
from mxrec._checkpoint import arrays
from mxrec._config.table_config import TableConfig
from mxrec._export import perfect_hash, stock_ops, stock_search
from mxrec._table.feature import Feature
from mxrec._table.retrieval import NO_KEY, Search, strings_lacking

QUANTIZATIONS = (None, "float16", "int8")
_EXACT_IN_FLOAT = 2**24


class FrozenTable:
    """A read-only table, in which a perfect hash gives each key a slot.

    The keys and the rows are variables, which are saved beside the graph and so escape its limit of
    2 GB. Each has its own type, because ONNX and OpenVINO cannot read bits as another type.
    """

    is_frozen = True

    def __init__(self, config: TableConfig, keys: list[np.ndarray], quantize: str | None) -> None:
        """Creates empty slots, and clears `keys` to free memory. `put` must then add each row."""
        self.config, self._quantize, self._finite = config, quantize, True
        self.rowless = np.unique(np.array(config.padding.padding_keys, np.int64))
        for piece in keys:
            self.rowless = np.setdiff1d(self.rowless, piece[np.isin(piece, self.rowless)])
        self.strings: list[dict[str, np.ndarray]] = []  # pieces, for a table that keeps them
        self._listings: dict[Any, tf.Variable] = {}
        self.size = sum(map(len, keys))
        keys[:] = [np.concatenate([self.rowless, *keys])]
        self._is_wide = 2 * len(keys[0]) > _EXACT_IN_FLOAT or not (
            -_EXACT_IN_FLOAT <= keys[0].min(initial=0) <= keys[0].max(initial=0) <= _EXACT_IN_FLOAT
        )
        self._hash, self._is_counting = perfect_hash.build(keys.pop()), False

        def variable(name: str, dtype: str, *shape: int) -> tf.Variable:
            return tf.Variable(tf.zeros(shape, dtype), False, name=name)

        slots = self._hash.slots
        with tf.device("CPU"):
            self._offsets = tf.Variable(self._hash.offsets, False, name="offsets")
            self._keys = variable("keys", "int64", slots)
            self._rows = variable("rows", quantize or config.storage.row_dtype, slots, config.dim)
            # The step and the centre of each int8 row.
            self._ranges = variable("ranges", "float32", slots * (quantize == "int8"), 2)
            # The ids that the copy from `counting` has read, and those of them that had no row.
            self.counts = variable("counts", "int64", 2)
        # An unused slot holds the key 0, so a lookup of 0 could find a false match. Its slot
        # therefore starts with another key, which hashes to a different slot.
        first = self._hash.slots_of(np.zeros(1, np.int64))
        _write(self._keys, first, np.array([len(self._hash.offsets)]))

    def put(self, keys: np.ndarray, rows: np.ndarray) -> None:
        """Stores the keys' rows. Call it also for the `rowless` padding keys, with their values."""
        if not len(keys):
            return
        slots = self._hash.slots_of(keys)
        self._finite &= bool(np.isfinite(rows).all())
        if self._quantize:
            rows = rows.astype(np.float32, copy=False)
            self._check_range(rows, self._quantize)
        if self._quantize == "int8":
            rows, ranges = _to_int8(rows)
            _write(self._ranges, slots, ranges)
        _write(self._keys, slots, keys)
        _write(self._rows, slots, rows)

    def free(self) -> None:
        """Gives the memory back now. TensorFlow's graphs keep the variables until a collection."""
        del self._hash, self.strings[:]
        parts = self._offsets, self._keys, self._rows, self._ranges, *self._listings.values()
        for variable in parts:
            tf.raw_ops.AssignVariableOp(resource=variable.handle, value=tf.zeros(0, variable.dtype))

    def counting(self) -> "FrozenTable":
        """Returns a table with the same variables, whose lookups add to `counts`."""
        other = copy.copy(self)
        other._is_counting = True
        del other._hash  # `free` must release it.
        return other

    def _check_range(self, rows: np.ndarray, quantize: str) -> None:
        largest = np.abs(rows).max()
        if not largest <= np.finfo(np.float16 if quantize == "float16" else np.float32).max:
            raise ValueError(
                f"Table '{self.config.name}' holds the value {largest}, which "
                f"quantize={quantize!r} cannot store. Leave `quantize` out."
            )

    def _find(self, keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the slot of each of the 1-D keys, and whether it holds that key."""
        count = self._keys.shape[0]
        offsets = tf.gather(self._offsets, keys % self._offsets.shape[0])
        slots = (keys % count + tf.cast(offsets, tf.int64)) % count
        return slots, tf.equal(tf.gather(self._keys, slots), keys)

    def contains(self, keys: tf.Tensor) -> tf.Tensor:
        found = tf.reshape(self._find(tf.reshape(keys, [-1]))[1], tf.shape(keys))
        return found & is_none_of(keys, self.rowless.tolist())

    def _rows_in(self, slots: tf.Tensor) -> tf.Tensor:
        rows = tf.cast(tf.gather(self._rows, slots), tf.float32)
        if self._quantize != "int8":
            return rows
        step, centre = tf.split(tf.gather(self._ranges, slots), 2, 1)
        return rows * step + centre

    def _listed(self, with_padding: bool, strings: bool) -> tf.Variable:
        """Returns the sorted keys, or their strings. An export has only those that it uses."""
        if (with_padding, strings) not in self._listings:
            with tf.init_scope(), tf.device("CPU"):
                keys = self._keys.numpy()
                # The key in an unused slot belongs in another.
                keys = keys[self._find(tf.constant(keys))[0].numpy() == np.arange(len(keys))]
                left_out = self.rowless if with_padding else self.config.padding.keys
                keys = np.setdiff1d(keys, np.array(left_out, np.int64), assume_unique=True)
                listing = self._strings_of(np.sort(keys)) if strings else np.sort(keys)
                self._listings[with_padding, strings] = tf.Variable(listing, False, name="listing")
        return self._listings[with_padding, strings]

    def _strings_of(self, keys: np.ndarray) -> tf.Tensor:
        known = {
            k: s for piece in self.strings for k, s in (arrays.strings_of(piece) or {}).items()
        }
        if lacking := sum(key not in known for key in keys.tolist()):
            raise strings_lacking(self.config.name, lacking)
        return tf.constant([known[key] for key in keys.tolist()], tf.string)

    def export(self, strings: bool) -> tuple[tf.Tensor, tf.Tensor]:
        rows = self._rows_in(self._find(self._listed(True, False).value())[0])
        return self._listed(True, strings).value(), rows

    def top_k(self, search: Search) -> tuple[tf.Tensor, tf.Tensor]:
        keys, ids = self._listed(False, False), self._listed(False, search.strings)
        scores, places = stock_search.top_k(
            search, keys, lambda places: self._rows_in(self._find(tf.gather(keys, places))[0])
        )
        none = tf.fill(tf.shape(places), tf.constant("" if search.strings else NO_KEY, ids.dtype))
        if not keys.shape[0]:
            return scores, none
        return scores, tf.where(places < 0, none, tf.gather(ids, tf.maximum(places, 0)))

    @staticmethod
    def look_up(features: Sequence[Feature], keys: list[Any], *_: Any) -> list[tf.Tensor]:
        return [each.table._reduce(each, own) for each, own in zip(features, keys, strict=True)]

    def _reduce(self, feature: Feature, keys: tf.Tensor) -> tf.Tensor:
        """Looks up one feature."""
        config, keys, kept = self.config, tf.reshape(keys, [-1]), None
        slots, present = self._find(keys)
        no_id = [] if config.padding.padding_idx is None else [config.padding.padding_idx]
        if unread := config.padding.keys if feature.combiner else no_id:
            kept = is_none_of(keys, sorted(unread))
        if self._is_counting:
            read = tf.ones_like(present) if kept is None else kept
            self.counts.assign_add(tf.math.count_nonzero([read, read & ~present], 1))
        rows, default = self._rows_in(slots), feature.default_row()
        # A missing row can be zeroed by multiplying it by 0, but only if every value is finite.
        finite = self._finite and not tf.is_tensor(default) and np.isfinite(default).all()
        if not finite or default.any():
            rows, present = tf.where(present[:, None], rows, default), None
        if not finite and kept is not None:
            rows = tf.where(kept[:, None], rows, 0)
        output = stock_ops.reduce_rows(rows, feature.bags, feature.combiner or "sum", kept, present)
        return output * _one_if_exact(slots) if self._is_wide else output


def _one_if_exact(slots: tf.Tensor) -> tf.Tensor:
    """Returns NaN in a runtime that would look ids up in the wrong slots, and otherwise 1.

    OpenVINO cuts integers to 32 bits, and divides them as floats. The test depends on `slots` so
    that no converter works it out beforehand.
    """
    large, prime = 2**40 + 2**25 + 1, 1009
    remainder = (tf.reduce_sum(slots[:1]) * prime + large) % prime
    return tf.where(tf.equal(remainder, large % prime), 1.0, np.nan)


def _write(variable: tf.Variable, slots: np.ndarray, values: np.ndarray) -> None:
    values = values.astype(variable.dtype.as_numpy_dtype, copy=False)
    with tf.device("CPU"):
        variable.scatter_update(tf.IndexedSlices(values, slots))


class StockKernels(ExportedTables):
    """The kernels that an export uses while it traces. They use only stock TensorFlow ops."""

    sparse_bags = staticmethod(stock_ops.sparse_bags)
    reduce_matrix = staticmethod(stock_ops.reduce_matrix)


def _to_int8(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Maps each row to -127..127. Returns those levels, and each row's step and centre."""
    low, high = rows.min(1, keepdims=True) / 2, rows.max(1, keepdims=True) / 2
    centre, step = low + high, (high - low) / 127
    levels = np.divide(rows - centre, step, out=np.zeros_like(rows), where=step > 0)
    return np.clip(np.rint(levels), -127, 127), np.hstack([step, centre])
