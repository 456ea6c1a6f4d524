"""The tables of an export that needs only stock TensorFlow."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from mxrec._comm import together
from mxrec._export import description, signatures
from mxrec._export.endpoints import Endpoint
from mxrec._export.frozen import FrozenTable, StockKernels
from mxrec._export.gathering import OP, gathered
from mxrec._table.core import TableCore
from mxrec._table.table import Table
from mxrec._tf import tf_internals


class StockTables:
    """It has the methods of `LiveTables`. Every rank must create it."""

    def __init__(self, tables: Sequence[TableCore], quantize: str | None) -> None:
        self._frozen = {table: _frozen(table, quantize) for table in tables}
        self.kernels = StockKernels(self._frozen)

    def contribute(self) -> None:
        """The rows have been gathered already."""

    def write(
        self, _stage: str, module: tf.Module, step: int, endpoints: Mapping[str, Endpoint]
    ) -> None:
        """Adds a twin of each signature that counts unknown ids, which ONNX could not do."""
        counting = StockKernels({table: each.counting() for table, each in self._frozen.items()})
        tables = [description.ExportedTable(x.name, each.size) for x, each in self._frozen.items()]
        counted = {
            name: signatures.by_name(each.traced_on(counting), each.specs, each.names)
            for name, each in endpoints.items()
        }
        description.attach(
            module,
            description.Description(step, tables, None),
            counts=[each.counts for each in self._frozen.values()],
            counted=counted | {"serving_default": next(iter(counted.values()))},
        )

    def custom_parts(self, function: Any) -> list[str]:
        ops = tf_internals.op_types(function.graph)
        return sorted(f"the op {op}" for op in ops if op.startswith("Mxrec"))

    def free(self) -> None:
        for each in self._frozen.values():
            each.free()


def _frozen(table: TableCore, quantize: str | None) -> FrozenTable:
    """The table is read twice, in pieces, so that no copy of its rows is made but the result."""
    version = int(table.stats().version)
    keys = [piece["keys"] for piece in gathered(table, version, with_rows=False)]
    served = together.on_every_rank(OP, lambda: FrozenTable(table.config, keys, quantize))
    for piece in gathered(table, version, with_rows=True):
        together.on_every_rank(
            OP, functools.partial(served.put, piece.pop("keys"), piece.pop("rows"))
        )
        served.strings += [piece] if piece else []
    initial = Table(table).lookup(served.rowless).numpy()
    together.on_every_rank(OP, lambda: served.put(served.rowless, initial))
    return served
