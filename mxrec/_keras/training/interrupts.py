"""Keeps Python's signal handlers out of an eager step, as a traced one is by nature.

A handler that saves, or a KeyboardInterrupt, would otherwise find the tables one step ahead of the
dense weights.
"""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

# Those with which users and schedulers ask a job to stop or to save.
_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2


@contextlib.contextmanager
def deferred() -> Iterator[None]:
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
