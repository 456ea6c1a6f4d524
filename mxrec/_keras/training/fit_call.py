"""What surrounds one call of `fit` or `evaluate`."""

import contextlib
import contextvars
from typing import Any

import keras

from mxrec._keras.training.distributed_callback import Distributed

# A callback may put work here that must follow every other callback's, or an exception.
ending: contextvars.ContextVar[contextlib.ExitStack | None] = contextvars.ContextVar(
    "ending", default=None
)


def with_distributed(callbacks: Any) -> Any:
    """Puts `Distributed` first, so that no callback and no result has one rank's metrics alone."""
    is_made = isinstance(callbacks, keras.callbacks.CallbackList)
    given = callbacks.callbacks if is_made else keras.tree.flatten(callbacks or [])
    own = [callback for callback in given if isinstance(callback, Distributed)]
    if not is_made:
        return [*(own or [Distributed()]), *(callback for callback in given if callback not in own)]
    if not own:
        raise RuntimeError(
            "Under mpirun, each rank would report its own metrics. Put "
            "mxrec.callbacks.Distributed() first in the CallbackList, or pass a plain list."
        )
    return callbacks
