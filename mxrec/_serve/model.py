"""A loaded export: its signatures, its tables, and the step that it holds."""

import contextlib
import dataclasses
import itertools
import posixpath
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from mxrec._base import arguments, gate
from mxrec._checkpoint import blocks, files
from mxrec._export import description
from mxrec._export.publishing import LIVE_ROWS
from mxrec._keras.layers.embedding import SparseEmbedding
from mxrec._serve import tensors
from mxrec._table import table_state
from mxrec._table.core import TableCore
from mxrec._tf import tf_internals
from mxrec._tf.library import ops

DEFAULT = "serving_default"
# The parts of TensorFlow's messages that describe the graph, and not the fault.
_GRAPH_DETAILS = re.compile(
    r"Graph execution error:|Detected at node.*|<stack traces unavailable>|\[\[.*?\]\]|\[Op:.*?\]"
)


@dataclasses.dataclass(frozen=True)
class Signature:
    name: str
    inputs: dict[str, tf.TensorSpec]  # in the order in which `function` takes them
    outputs: dict[str, tf.TensorSpec]
    function: Any

    @classmethod
    def of(cls, name: str, loaded: Any, counted: Any) -> "Signature":
        """`counted` is None, or a twin of the `loaded` signature that counts unknown ids."""
        specs = map(tf.TensorSpec.from_tensor, loaded.inputs)
        inputs = dict(zip(tf_internals.keywords_of(loaded), specs, strict=False))
        if counted is None:
            return cls(name, inputs, loaded.structured_outputs, loaded)
        (function,) = counted.concrete_functions
        return cls(name, dict(sorted(inputs.items())), loaded.structured_outputs, function)


@dataclasses.dataclass(frozen=True)
class TableCounts:
    name: str
    keys: int
    ids: int  # that requests have looked up, padding aside
    unknown_ids: int


class Model:
    """A live export answers nothing until `load_rows`, or a follower, has filled its tables."""

    def __init__(self, folder: str, saved_at: float) -> None:
        """`folder` is local. `saved_at` is when the export was written, in seconds."""
        self._folder, self._loaded = folder, tf.saved_model.load(folder)
        self.description, self._parts = description.read(self._loaded)
        self.step, self.saved_at = self.description.step, saved_at
        self.is_ready, self.has_rows = False, self.description.live is None
        self.tables: list[TableCore] = []
        self.dense: list[tf.Variable] = []
        if self.description.live:
            self.dense = list(self._parts.dense)
            for table, resource in zip(self.description.tables, self._parts.tables, strict=True):
                core = SparseEmbedding(**table.arguments, name=table.name)._core
                self.tables.append(core.with_handle(resource.resource_handle))
        counted = dict(getattr(self._parts, "counted", {}))
        self.signatures = {
            name: Signature.of(name, each, counted.get(name))
            for name, each in self._loaded.signatures.items()
        }
        if DEFAULT not in self.signatures:
            raise ValueError(
                f"{folder} has no default signature. Write it with mxrec.export_model."
            )
        self._gate_parts, self._counts_before = {id(self)}, np.zeros(0, np.int64)

    def load_rows(self) -> None:
        """Fills a live export's tables with the rows that it was exported with."""
        assert self.description.live
        folder = posixpath.dirname(f"{self._folder}/{LIVE_ROWS}")
        pieces = blocks.read(folder, self.description.live.rows)
        for table, described in zip(self.tables, self.description.tables, strict=True):
            staged = table.stage(rows_only=True, for_deltas=False)
            for piece in itertools.islice(pieces, described.pieces):
                table_state.merge(staged, piece, "piece")
            table.adopt(staged)
            table.erased = frozenset(described.erased)
        if next(pieces, None) is not None:
            raise files.damaged(f"{self._folder}/{LIVE_ROWS}", "belongs to another export")
        self.has_rows = True

    def warm_up(self) -> None:
        """Runs each signature once, since TensorFlow prepares a graph at its first call."""
        for signature in self.signatures.values():
            sample = {
                name: _sample(name, spec, signature.inputs)
                for name, spec in signature.inputs.items()
            }
            # A model may refuse made-up values, but its graph has been prepared by then.
            with contextlib.suppress(tensors.BadRequest, tf.errors.OpError):
                self.run(signature, sample)
        self._counts_before, self.is_ready = self._lookups(), True

    def changing(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which no request runs."""
        return gate.changing("the served model", self._gate_parts)

    def signature(self, name: Any) -> Signature:
        if not isinstance(name, str) or name not in self.signatures:
            raise tensors.BadRequest(
                f"There is no signature {name!r:.100}. The model has {sorted(self.signatures)}."
            )
        return self.signatures[name]

    def run(
        self, signature: Signature, inputs: Mapping[str, np.ndarray]
    ) -> tuple[dict[str, np.ndarray], int | None]:
        """Returns the outputs, and the step whose weights gave them."""
        given = [_tensor(inputs[name], spec) for name, spec in signature.inputs.items()]
        try:
            with gate.Call(lambda: self._gate_parts):
                outputs, step = tf_internals.call_flat(signature.function, given), self.step
        except (tf.errors.InvalidArgumentError, tf.errors.OutOfRangeError) as error:
            reason = " ".join(_GRAPH_DETAILS.sub("", error.message).split())
            raise tensors.BadRequest(f"The model refuses these inputs: {reason}") from None
        return {
            name: np.asarray(outputs[name].numpy(), tensors.wire_dtype(spec))
            for name, spec in signature.outputs.items()
        }, step

    def table_counts(self) -> list[TableCounts]:
        tables, counts = self.description.tables, self._lookups() - self._counts_before
        keys = [int(each.stats().keys) for each in self.tables] or [each.keys for each in tables]
        names = arguments.told_apart([table.name for table in tables])
        return [TableCounts(name, keys[i], *counts[i].tolist()) for i, name in enumerate(names)]

    def _lookups(self) -> np.ndarray:
        """Returns each table's ids that were looked up, and those that had no row."""
        live = [ops.mxrec_table_more_stats(table.handle)[:2] for table in self.tables]
        counts = live or [each.numpy() for each in getattr(self._parts, "counts", ())]
        return np.array(counts, np.int64)


def _tensor(array: np.ndarray, spec: tf.TensorSpec) -> tf.Tensor:
    is_same = array.dtype == spec.dtype.as_numpy_dtype
    return tf.constant(array, spec.dtype) if is_same else tf.cast(array, spec.dtype)


def _sample(name: str, spec: tf.TensorSpec, specs: Mapping[str, Any]) -> np.ndarray:
    """Returns an input of one sample, whose ragged or sparse features have one id."""
    dtype, shape = tensors.wire_dtype(spec), np.abs(tensors.shape_of(spec))
    if tensors.is_row_splits(name, specs):
        return np.arange(2, dtype=dtype)
    is_size = re.search(r"_(lengths(_\d+)?|dense_shape)$", name)
    return np.full(shape, b"" if dtype.kind == "O" else bool(is_size), dtype)
