"""Keeps a save in another thread or in a signal handler from seeing half of a training step."""

import contextlib
import signal
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from mxrec._tf import keras_internals, tf_internals

# The signals with which users and schedulers ask a job to stop or to save.
_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2
# The steps that are under way. Each has its thread, and the `id` of each variable that it trains.
_under_way: dict[object, tuple[int, frozenset[int]]] = {}


@contextlib.contextmanager
def counted(trained: Iterable[int]) -> Iterator[None]:
    """Records that a step is under way. While a step is traced, this marks its graph instead."""
    key, ids = object(), frozenset(trained)
    for graph in tf_internals.enclosing_graphs():
        graph._mxrec_trained = ids | trained_by(graph)
    if tf.executing_eagerly():
        _under_way[key] = threading.get_ident(), ids
    try:
        yield
    finally:
        _under_way.pop(key, None)


def trained_by(graph: tf.Graph) -> frozenset[int]:
    return getattr(graph, "_mxrec_trained", frozenset())


def is_stepping(model: keras.Layer) -> bool:
    """Returns whether another thread is inside a training step that changes the model."""
    own = {id(x) for v in model.variables for x in (v, keras_internals.uncast_value(v))}
    steps = list(_under_way.values())
    return any(thread != threading.get_ident() and own & ids for thread, ids in steps)


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Delays Python's signal handlers until an eager step ends, as a traced step does.

    A handler that saves, or a KeyboardInterrupt, would otherwise find the tables one step ahead of
    the dense weights.
    """
    if not tf.executing_eagerly() or threading.current_thread() is not threading.main_thread():
        yield
        return

    def note(number: int, _frame: Any) -> None:
        arrived.callback(signal.raise_signal, number)

    with contextlib.ExitStack() as arrived, contextlib.ExitStack() as undo:
        for number in _SIGNALS:
            if callable(handler := signal.getsignal(number)):
                undo.callback(signal.signal, number, handler)
                signal.signal(number, note)
        yield
