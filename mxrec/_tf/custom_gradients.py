"""Keeps TensorFlow's registry of gradients from holding tables for ever.

It keeps each traced `tf.custom_gradient`, and through it the graph and every table in that. Keras's
optimizers trace one. So a graph that uses a table owns its gradients instead. Those of any other
graph stay in the registry, where a copy of the graph may need them later.
"""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf


class _Entry:
    """What the registry holds in a gradient's place."""

    def __init__(self, gradient: Callable[..., Any]) -> None:
        self.kept: Any = gradient
        self._found: Any = weakref.ref(gradient)

    def __call__(self, *arguments: Any) -> Any:
        return self._found()(*arguments)


def _graphs() -> Iterator[Any]:
    """The function that is being traced, and those around it."""
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while graph is not None and graph.building_function:
        yield graph
        graph = graph.outer_graph


def entry_for(gradient: Callable[..., Any]) -> Callable[..., Any]:
    if not (graphs := list(_graphs())):
        return gradient
    entry = _Entry(gradient)
    for graph in graphs:
        graph._mxrec_gradients = [*getattr(graph, "_mxrec_gradients", ()), (entry, gradient)]
    if any(hasattr(graph, "_mxrec_uses_table") for graph in graphs):
        entry.kept = None
    return entry


def note_table() -> None:
    """Call it wherever a graph may come to use a table."""
    for graph in _graphs():
        graph._mxrec_uses_table = True
        for entry, _ in getattr(graph, "_mxrec_gradients", ()):
            entry.kept = None
