"""Which checkpoints a model descends from, and what it has restored but does not hold.

A *run* is a model from its creation or its last restore on. A lineage lists the runs that led to a
checkpoint, each with the number of its saves that did.
"""

import dataclasses
import os
import weakref
from collections.abc import Sequence

import keras
import numpy as np

from mxrec._checkpoint import files
from mxrec._checkpoint.manifest import Manifest, Run, SavedVariable, lineage_of, new_id
from mxrec._keras.matching.naming import saved_tables_of
from mxrec._table.core import TableCore

# Checkpoints from more restarts ago than this are no longer pruned.
_MOST_RUNS = 256


@dataclasses.dataclass(frozen=True)
class Leftovers:
    """What a restore found no place for. It counts until the model takes a step."""

    directory: str
    step: int
    steps: list[int]  # see steps_of
    # The variables of an optimizer that the model lacks, which go into its next save.
    optimizer: list[tuple[SavedVariable, np.ndarray]]
    lost: list[str]  # all else, in words


class History:
    def __init__(self) -> None:
        self._lineages: dict[str, list[Run]] = {}
        self.leftovers: Leftovers | None = None

    def restored(self, directory: str, name: str, saved: Manifest | None) -> None:
        """Without `saved`, the model has only a part of that checkpoint, and prunes nothing old."""
        self._lineages = {
            key_of(directory): [*(lineage_of(name, saved) if saved else ()), _new_run()]
        }

    def next_lineage(self, directory: str) -> list[Run]:
        """That of a save that is about to be made."""
        *earlier, own = self._lineages.get(key_of(directory)) or [_new_run()]
        lineage = [*earlier, Run(own.id, own.saves + 1)][-_MOST_RUNS:]
        self._lineages[key_of(directory)] = lineage
        return lineage

    def leftovers_at(self, steps: list[int]) -> Leftovers | None:
        if self.leftovers and self.leftovers.steps != steps:
            self.leftovers = None
        return self.leftovers


_histories: weakref.WeakKeyDictionary[keras.Layer, History] = weakref.WeakKeyDictionary()


def history_of(model: keras.Layer) -> History:
    return _histories.setdefault(model, History())


def key_of(directory: str) -> str:
    return os.path.realpath(name) if (name := files.local(directory)) else directory


def steps_of(model: keras.Layer, tables: Sequence[TableCore]) -> list[int]:
    """Those of its optimizer, and of each table."""
    optimizer = getattr(model, "optimizer", None)
    steps = int(optimizer.iterations.numpy()) if optimizer is not None and optimizer.built else 0
    return [steps, *(int(table.stats().steps) for table in tables)]


def step_of(model: keras.Layer) -> int:
    """Returns the step of the checkpoint that the model holds, or else that of its optimizer."""
    steps = steps_of(model, saved_tables_of(model))
    restored = history_of(model).leftovers
    return restored.step if restored and restored.steps == steps else steps[0] or max(steps)


def _new_run() -> Run:
    return Run(new_id(), 0)
