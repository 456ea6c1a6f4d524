"""Gives a ticket the norm of the gradient that it names, at no cost unless something reads it.

A tape's caller gets a copy of the ticket that has the norm. If that very copy reaches a step, the
step takes the original instead, and a graph then prunes the op that would have computed the norm.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from mxrec._table.table import Table
from mxrec._tf.library import ops
from mxrec._training.anchor import table_of


def measured(tables: Sequence[Table], tickets: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    with tf.device("CPU"):
        return ops.mxrec_tickets_with_norms([table.resource_handle for table in tables], tickets)


def with_norms(gradients: Any, sources: Any) -> Any:
    """`gradients` has the structure of `sources`, and so has the result."""
    flat, tables = tf.nest.flatten(gradients), list(map(table_of, tf.nest.flatten(sources)))
    found = {
        i: table for i, table in enumerate(tables) if table is not None and flat[i] is not None
    }
    if not found:
        return gradients
    copies = measured(list(found.values()), [flat[i] for i in found])
    for i, copy in zip(found, copies, strict=True):
        copy._mxrec_original, flat[i] = flat[i], copy
    return tf.nest.pack_sequence_as(gradients, flat)


def without_norm(gradient: Any) -> Any:
    """The original of a ticket that nothing has changed. Any other gradient stays as it is."""
    return getattr(gradient, "_mxrec_original", gradient)
