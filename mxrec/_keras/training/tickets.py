"""Gives a ticket the norm of the gradient that it names, at no cost unless something reads it.

A tape returns a copy of the ticket that is scaled to that norm. If the copy reaches a step
unchanged, the step uses the original instead, and a graph then prunes the op that computes the
norm.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from mxrec._base.runtime import set_to
from mxrec._keras.anchor import table_of
from mxrec._table.core import TableCore
from mxrec._tf import tapes, tf_internals
from mxrec._tf.library import ops


def measured(
    tables: Sequence[TableCore], tickets: Sequence[tf.Tensor], known: bool = True
) -> list[tf.Tensor]:
    handles = [table.handle for table in tables]
    with tf.device("CPU"):
        return ops.mxrec_tickets_with_norms(handles, tickets, known=known)


def _places(gradients: Sequence[Any], variables: Sequence[Any]) -> dict[int, TableCore]:
    tables = enumerate(map(table_of, variables))
    return {i: table for i, table in tables if table is not None and gradients[i] is not None}


def with_norms(gradients: Any, sources: Any) -> Any:
    """Gives each ticket among `gradients` its norm. The result has the structure of `sources`."""
    flat = tf.nest.flatten(gradients)
    if not (found := _places(flat, tf.nest.flatten(sources))):
        return gradients
    copies = measured(list(found.values()), [flat[i] for i in found])
    for i, copy in zip(found, copies, strict=True):
        copy._mxrec_original, flat[i] = flat[i], copy
    return tf.nest.pack_sequence_as(gradients, flat)


def only_those_asked_for(
    gradient: Callable[[Any], Any], sources: Any, watched: Sequence[Any]
) -> Any:
    """Calls `gradient` for the sources, and makes every other watched table discard its gradient.

    A `tf.function` computes the gradients of all its variables, whichever of them a tape wants.
    """
    spare = [variable for variable in watched if table_of(variable) is not None]
    if spare:
        asked = set(map(table_of, tf.nest.flatten(sources)))
        spare = [variable for variable in spare if table_of(variable) not in asked]
    handles = {id(variable.handle) for variable in spare}
    with set_to(tapes.discarding, (tf_internals.current_function(), handles)):
        found, unwanted = gradient([sources, spare]) if spare else (gradient(sources), [])
    for ticket, variable in zip(unwanted, spare, strict=True):
        if ticket is not None:
            ops.mxrec_table_discard(variable._mxrec_table.handle, ticket)
    return found


def without_norm(gradient: Any) -> Any:
    """Returns the original of an unchanged ticket, and any other gradient as it is."""
    return getattr(gradient, "_mxrec_original", gradient)


def passed_on(gradients: Sequence[Any], variables: Sequence[Any], may_clip: bool) -> list[Any]:
    """Returns the gradients that an outer optimizer passes to the optimizers inside it.

    The outer optimizer unscales or averages the dense gradients but not the tickets, whose norms
    are then wrong. So if an inner optimizer `may_clip`, the tickets are marked as having no known
    norm, and the step refuses them if they have been clipped.
    """
    passed = list(map(without_norm, gradients))
    if may_clip and (found := _places(passed, variables)):
        copies = measured(list(found.values()), [passed[i] for i in found], known=False)
        for i, copy in zip(found, copies, strict=True):
            passed[i] = copy
    return passed
