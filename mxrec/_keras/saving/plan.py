"""Decides which saved value each part of a model gets, and reports what does not fit."""

import collections
import json
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import keras
import numpy as np

from mxrec._base import stack
from mxrec._checkpoint import matcher
from mxrec._checkpoint.directory import Checkpoint
from mxrec._checkpoint.manifest import SavedVariable
from mxrec._checkpoint.matcher import Part
from mxrec._keras.matching import vocabularies
from mxrec._keras.matching.naming import Names, variable_part
from mxrec._keras.saving import dense
from mxrec._table import table_state
from mxrec._table.core import TableCore

_OTHER_MODEL = (
    "Build the same model first, with the same names for its layers and inputs, or pass "
    "skip_mismatch=True, or name the tables to restore in `tables`."
)
_OTHER_OPTIMIZER = (
    "To train on with another optimizer, or other trainable layers, restore before you compile."
)


class RestorePlan:
    """What a restore will assign. Creating a plan changes nothing, except to build the optimizer.

    Unless `partly` is set, the constructor raises if anything does not fit.

    Attributes:
        tables: Each table to restore, with its number in the checkpoint.
        values: Each dense variable to restore, with its value.
        vocabularies: Each lookup layer that is not adapted yet, with its saved vocabulary.
        has_optimizer: Whether the model's optimizer is among the values.
        spare_optimizer: If the model has no optimizer, the saved one's variables for its next save.
        lost: A description of everything else that the checkpoint has and the model cannot take.
    """

    def __init__(
        self,
        model: keras.Layer,
        own: list[TableCore],
        checkpoint: Checkpoint,
        wanted: Sequence[str] | None,
        partly: bool,
        with_optimizer: bool,
    ) -> None:
        self._model, self._own, self._names = model, own, Names(model)
        self._checkpoint, self._saved, self._partly = checkpoint, checkpoint.manifest, partly
        self.tables: list[tuple[TableCore, int]] = []
        self.values: list[tuple[Any, np.ndarray]] = []
        self.vocabularies: list[tuple[keras.Layer, list[Any]]] = []
        self.has_optimizer = False
        self.spare_optimizer: list[tuple[SavedVariable, np.ndarray]] = []
        self.lost: list[str] = []
        self._unrestored: list[str] = []
        self._unused: list[str] = []
        self._fit_tables(wanted)
        values = dense.read(checkpoint) if wanted is None or self._saved.vocabularies else None
        if values and wanted is None:
            owners = self._fit_variables(values.model)
            if with_optimizer and values.optimizer:
                self._fit_optimizer(values.optimizer, owners)
        if values:
            self._fit_vocabularies(values.vocabularies, wanted is None and self.is_whole)
        self._report()

    @property
    def is_whole(self) -> bool:
        return not (self._unrestored or self._unused)

    def _fit_tables(self, wanted: Sequence[str] | None) -> None:
        tables = self._saved.tables
        own, saved, numbers = self._names.match_tables(self._own, tables)
        if wanted is None and not self._partly:
            require_all(own, saved, numbers, "tables", _OTHER_MODEL)
        for i, (table, part) in enumerate(zip(self._own, own, strict=True)):
            if wanted is not None and table.name not in wanted:
                continue
            if i in numbers and part.shape == saved[numbers[i]].shape:
                self.tables.append((table, numbers[i]))
            elif i in numbers:
                dim = tables[numbers[i]].dim
                if not self._partly:
                    table_state.check_dim(table.config, (dim,))
                self._unrestored.append(f"{part.title} (dim {part.shape[0]}, saved with {dim})")
            elif self._partly:
                self._unrestored.append(part.title)
            else:
                raise ValueError(
                    f"The checkpoint has no {part.title}. It has {matcher.listed(saved)}."
                )
        if wanted is None:
            self._unused += [
                part.title for n, part in enumerate(saved) if n not in numbers.values()
            ]

    def _fit_vocabularies(self, texts: list[np.ndarray], is_same_model: bool) -> None:
        way_out = "Restore into a new model in which it is not adapted, and it gets the saved one."
        saved = self._saved.vocabularies
        empty, unused = vocabularies.check(self._model, self._names, saved, way_out, is_same_model)
        for layer, place in empty:
            entries = json.loads(texts[place].tobytes())
            if not vocabularies.can_fill(layer, entries):
                raise ValueError(
                    f"Layer '{layer.name}' cannot take its saved vocabulary. Give it the settings "
                    "that it was saved with and, under TF-IDF, adapt it first."
                )
            self.vocabularies.append((layer, entries))
        self.lost += [f"the vocabulary of {each.part.title}" for each in unused]

    def _fit_variables(self, values: list[np.ndarray]) -> dict[int, int]:
        """Matches the dense variables, and maps the model's slot owners to the saved ones.

        Owners are numbered as in `dense.optimizer_variables`: dense variables, and then tables.
        """
        named = self._names.variables()
        variables, own = [variable for variable, _ in named], [part for _, part in named]
        described = self._saved.variables or [SavedVariable("", None, {})] * len(values)
        saved = [
            variable_part(d.name, d.clues, v.shape) for d, v in zip(described, values, strict=False)
        ]
        if self._saved.variables:
            places = self._names.match(own, saved)
        else:  # Version 1 has no names.
            places = dict(enumerate(range(len(own)))) if len(own) == len(saved) else {}
            _warn_of_order(self._checkpoint.folder, [own[i] for i in places])
        if not self._partly:
            require_all(own, saved, places, "dense variables", _OTHER_MODEL)
        taken = set(places.values())
        self._unused += [
            f"{p.title} {tuple(p.shape)}" for n, p in enumerate(saved) if n not in taken
        ]
        for i, variable in enumerate(variables):
            if i not in places:
                self._unrestored.append(f"'{variable.path}'")
            elif self._take(variable, values[places[i]], "model", _OTHER_MODEL):
                continue
            places.pop(i, None)
        numbers = {table: number for table, number in self.tables}
        return places | {
            len(own) + i: len(saved) + numbers[table]
            for i, table in enumerate(self._own)
            if table in numbers
        }

    def _take(self, variable: Any, value: np.ndarray, owner: str, way_out: str) -> bool:
        shape = tuple(variable.shape)
        if shape == value.shape:
            self.values.append((variable, value))
        elif self._partly:
            self._unrestored.append(f"'{variable.path}' (shape {shape}, saved with {value.shape})")
        else:
            raise ValueError(
                f"The {owner}'s variable '{variable.path}' has shape {shape}, but was saved with "
                f"{value.shape}. {way_out}"
            )
        return shape == value.shape

    def _fit_optimizer(self, values: list[np.ndarray], owners: dict[int, int]) -> None:
        saved = self._saved.variables[self._saved.model_variables :]
        if dense.optimizer_of(self._model) is None:
            if not (saved and self.is_whole):
                self.lost.append("the state of the model's optimizer")
                return
            ours: dict[int | None, int] = {theirs: own for own, theirs in owners.items()}
            renumbered = (SavedVariable(x.name, ours.get(x.slot_of), x.clues) for x in saved)
            self.spare_optimizer = list(zip(renumbered, values, strict=True))
            return
        dense.build_optimizer(self._model)
        named = dense.optimizer_variables(self._model, self._own)
        slots, own = [slot for _, slot in named], [each for each, _ in named]
        if saved:
            places = _slots(own, saved, owners)
        else:
            slots = self._model.optimizer.variables
            places = dict(enumerate(range(len(slots)))) if len(slots) == len(values) else {}
        if not (self._partly or len(places) == len(slots) == len(values)):
            names = [each.name for each in self._saved.variables[: self._saved.model_variables]]
            names += [table.name for table in self._saved.tables]
            unsaved = [repr(slot.name) for i, slot in enumerate(slots) if i not in places]
            unused = [
                repr(each.name if each.slot_of is None else f"{each.name} of {names[each.slot_of]}")
                for n, each in enumerate(saved)
                if n not in places.values()
            ]
            raise ValueError(
                f"The optimizer has {len(slots)} dense variables, and was saved with "
                f"{len(values)}. Only the optimizer has: {', '.join(unsaved[:6]) or 'none'}. Only "
                f"the checkpoint has: {', '.join(unused[:6]) or 'none'}. {_OTHER_OPTIMIZER}"
            )
        if not places:
            self._unrestored.append("the state of the model's optimizer")
        for i, place in places.items():
            self._take(slots[i], values[place], "optimizer", _OTHER_OPTIMIZER)
        self.has_optimizer = bool(places)

    def _report(self) -> None:
        folder = self._checkpoint.folder
        if self.is_whole:
            return
        if not (self.tables or self.values):
            raise ValueError(
                f"Nothing in {folder} fits the model, which has {', '.join(self._unrestored)}. "
                "Give its layers the names that they were saved with."
            )
        lists = {
            "These stay as they were": self._unrestored,
            "Only the checkpoint has": self._unused,
        }
        parts = [f"{title}: {', '.join(items)}." for title, items in lists.items() if items]
        stack.warn_user(f"Not all of {folder} fits by name. {' '.join(parts)}")


def require_all(
    own: list[Part], saved: list[Part], places: dict[int, int], what: str, way_out: str
) -> None:
    taken = set(places.values())
    if len(own) == len(saved) == len(taken):
        return
    shared = collections.Counter(places.values())
    unsaved = [part for i, part in enumerate(own) if shared[places.get(i, -1)] != 1]
    unused = [part for n, part in enumerate(saved) if n not in taken]
    raise ValueError(
        f"The model has {len(own)} {what}, and was saved with {len(saved)}. Only the model has: "
        f"{matcher.listed(unsaved)}. Only the checkpoint has: {matcher.listed(unused)}. "
        f"{way_out}"
    )


def _slots(
    own: list[SavedVariable], saved: list[SavedVariable], owners: dict[int, int]
) -> dict[int, int]:
    """Maps the optimizer's variables to the saved ones, by their names and their owners.

    Nothing matches if the saved optimizer is of another kind, even where the names agree.
    """
    if dense.kind_of(own) != dense.kind_of(saved):
        return {}
    groups: dict[Hashable, tuple[list[int], list[int]]] = collections.defaultdict(lambda: ([], []))
    for i, each in enumerate(own):
        owner = None if each.slot_of is None else owners.get(each.slot_of, -1)
        groups[each.name, owner][0].append(i)
    for place, each in enumerate(saved):
        groups[each.name, each.slot_of][1].append(place)
    alike = (
        zip(*sides, strict=True) for sides in groups.values() if len(sides[0]) == len(sides[1])
    )
    return dict(pair for pairs in alike for pair in pairs)


def _warn_of_order(folder: str, parts: list[Part]) -> None:
    """Warns of variables that format 1, which has no names, cannot tell apart by their shapes."""
    alike: dict[Hashable, dict[str, Part]] = collections.defaultdict(dict)
    for part in parts:
        alike[tuple(part.shape), part.name.rpartition("/")[2]][part.name] = part
    doubtful = [part for group in alike.values() if len(group) > 1 for part in group.values()]
    if doubtful:
        warnings.warn(
            f"{folder} is of format version 1, which holds no names of dense weights. They are "
            "matched by order, and it cannot be checked that "
            f"{matcher.listed(sorted(doubtful, key=lambda part: part.name))} are in the order in "
            "which they were saved. Build the model just as it was, and save it again.",
            stacklevel=2,
        )
