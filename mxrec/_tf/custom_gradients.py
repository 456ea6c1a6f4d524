"""Keeps TensorFlow's registry of gradients from holding tables for ever.

The registry keeps each traced `tf.custom_gradient`, and through it the graph and every table in
that graph. Keras's optimizers trace such a gradient. So a graph that uses a table owns its gradient
functions, and the registry refers to them weakly. The gradients of any other graph stay in the
registry, where a copy of the graph may need them later.
"""

import weakref
from collections.abc import Callable
from typing import Any

from mxrec._tf import tf_internals


class _Entry:
    """Stands in the registry for a gradient function, and keeps it alive while `kept` is set."""

    def __init__(self, gradient: Callable[..., Any]) -> None:
        self.kept: Any = gradient
        self._found: Any = weakref.ref(gradient)

    def __call__(self, *arguments: Any) -> Any:
        return self._found()(*arguments)


def entry_for(gradient: Callable[..., Any]) -> Callable[..., Any]:
    if not (graphs := list(tf_internals.enclosing_graphs())):
        return gradient
    entry = _Entry(gradient)
    for graph in graphs:
        graph._mxrec_gradients = [*getattr(graph, "_mxrec_gradients", ()), (entry, gradient)]
    if any(hasattr(graph, "_mxrec_uses_table") for graph in graphs):
        entry.kept = None
    return entry


def note_table() -> None:
    """Marks the graphs being traced as using a table. Call it wherever one may start to."""
    for graph in tf_internals.enclosing_graphs():
        graph._mxrec_uses_table = True
        for entry, _ in getattr(graph, "_mxrec_gradients", ()):
            entry.kept = None
