"""One module for each library that is timed. Each runs in a process and environment of its own."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

LEARNING_RATE = 0.05
INITIAL_ACCUMULATOR = 0.1


@dataclasses.dataclass(frozen=True)
class Case:
    """One library doing one job on one workload."""

    # Turns a batch of row numbers, [tables, bags, width], into what `call` takes. Not timed.
    prepare: Callable[[np.ndarray], Any]
    call: Callable[[Any], Any]
    # For a training step: the last table's present values for these row numbers.
    read: Callable[[np.ndarray], Any] | None = None
