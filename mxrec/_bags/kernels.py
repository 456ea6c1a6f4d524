"""The kernels that lookups and bags run on: mxrec's ops, unless an export swaps in its own."""

import contextvars
from typing import Any

from mxrec._tf.library import ops


class Kernels:
    sparse_bags = staticmethod(ops.mxrec_sparse_bags)

    def table(self, table: Any) -> Any:
        """Returns the object that answers the table's lookups."""
        return table

    def reduce_matrix(self, reduction: Any) -> Any:
        return reduction.run()[0]


# Each thread has its own value, so others can go on predicting while one thread exports.
current = contextvars.ContextVar("kernels", default=Kernels())  # noqa: B039
