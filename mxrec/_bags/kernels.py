"""The kernels that lookups and bags run on: mxrec's ops, unless an export swaps in its own."""

import contextvars
from collections.abc import Mapping
from typing import Any

from mxrec._tf.library import ops


class Kernels:
    sparse_bags = staticmethod(ops.mxrec_sparse_bags)

    def table(self, table: Any) -> Any:
        """Returns the object that answers the table's lookups."""
        return table

    def note_keys(self, table: Any, keys: Any) -> None:
        """Is told of each lookup, for `prefetch` to learn where its keys come from."""

    def reduce_matrix(self, reduction: Any) -> Any:
        return reduction.run()[0]


class ExportedTables(Kernels):
    """Has lookups read the stand-ins that an export holds for the tables."""

    def __init__(self, tables: Mapping[Any, Any]) -> None:
        self._tables = tables

    def table(self, table: Any) -> Any:
        if table not in self._tables:
            raise ValueError(
                f"The model looks up table '{table.name}', whose layer is not one of its own. "
                "Store the layer in an attribute of the model."
            )
        return self._tables[table]


# Each thread has its own value, so others can go on predicting while one thread exports.
current = contextvars.ContextVar("kernels", default=Kernels())  # noqa: B039


def is_exporting() -> bool:
    """Returns whether this thread is tracing a function for `export_model`."""
    return isinstance(current.get(), ExportedTables)
