"""What still fits of a checkpoint, in a model that has gained or lost features or layers.

Where a whole restore goes by order, a part that has come or gone would shift all that follow it. So
here names must be equal, and whatever is matched without a name of its own is reported.
"""

import collections
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import keras
import numpy as np

from mxrec._base import stack
from mxrec._saving import dense, naming
from mxrec._saving.directory import Checkpoint
from mxrec._saving.manifest import Manifest, SavedVariable
from mxrec._table.table import Table


class _Report:
    def __init__(self) -> None:
        self.unrestored: list[str] = []
        self.unused: list[str] = []
        self.guessed: list[str] = []

    def warn(self, folder: str) -> None:
        if not (self.unrestored or self.unused or self.guessed):
            return
        lists = {
            "These stay as they were": self.unrestored,
            "Only the checkpoint has": self.unused,
            "These have other names or none, and were matched by order or shape": self.guessed,
        }
        parts = [f"{title}: {', '.join(items)}." for title, items in lists.items() if items]
        stack.warn_user(f"Not all of {folder} fits by name. {' '.join(parts)}")


def read(
    model: keras.Layer,
    own: list[Table],
    checkpoint: Checkpoint,
    wanted: Sequence[str] | None,
    with_optimizer: bool,
) -> tuple[list[tuple[Table, int]], list[tuple[Any, np.ndarray]]]:
    """The tables that fit, with their numbers, and the dense variables, with their values."""
    report = _Report()
    tables = _tables(model, own, checkpoint.manifest, wanted, report)
    values = _variables(model, checkpoint, tables, report, with_optimizer) if wanted is None else []
    if not (tables or values) and (report.unrestored or report.unused):
        raise ValueError(
            f"Nothing in {checkpoint.folder} fits the model, which has "
            f"{', '.join(report.unrestored)}. Give its layers the names that they were saved with."
        )
    report.warn(checkpoint.folder)
    return tables, values


def _groups(
    own: Iterable[tuple[int, Hashable]], saved: Iterable[tuple[int, Hashable]]
) -> list[tuple[list[int], list[int]]]:
    """For each key, the places on either side that have it."""
    groups: dict[Hashable, tuple[list[int], list[int]]] = collections.defaultdict(lambda: ([], []))
    for side, parts in enumerate((own, saved)):
        for place, key in parts:
            groups[key][side].append(place)
    return list(groups.values())


def _unique_pairs(
    own: Iterable[tuple[int, Hashable]], saved: Iterable[tuple[int, Hashable]]
) -> dict[int, int]:
    return {
        ours[0]: theirs[0] for ours, theirs in _groups(own, saved) if len(ours) == len(theirs) == 1
    }


def _nested_pairs(own: dict[int, str], saved: dict[int, str]) -> dict[int, int]:
    """A path leaves out a layer that holds the whole model, so a new head lengthens it."""

    def is_within(outer: str, inner: str) -> bool:
        return "/" in inner and outer.endswith(f"/{inner}")

    alike = [
        (i, n)
        for i, ours in own.items()
        for n, theirs in saved.items()
        if is_within(ours, theirs) or is_within(theirs, ours)
    ]
    own_count, saved_count = (collections.Counter(pair[side] for pair in alike) for side in (0, 1))
    return {i: n for i, n in alike if own_count[i] == saved_count[n] == 1}


def _table_numbers(
    model: keras.Layer, own: list[Table], described: Manifest, report: _Report
) -> dict[int, int]:
    ours, theirs = naming.table_identities(model, own, described.tables)
    numbers: dict[int, int] = {}
    for mine, saved in _groups(enumerate(ours), enumerate(theirs)):
        if len(mine) == len(saved):
            numbers.update(zip(mine, saved, strict=True))
            if len(mine) > 1 or not any(own[mine[0]]._labels.values()):
                report.guessed += [f"table '{own[i]._config.name}'" for i in mine]

    # A table's path changes as it gains or loses features. It is then known by its name, or else by
    # a feature that it has kept. Features that shared a table each get a copy of it.
    free = [n for n in range(len(theirs)) if n not in numbers.values()]
    left = [i for i in range(len(own)) if i not in numbers]
    named = ((i, ours[i][0]) for i in left if own[i]._labels["name"])
    numbers |= _unique_pairs(named, ((n, theirs[n][0]) for n in free))
    for i in (i for i in left if not own[i]._labels["name"]):
        features = set(map(str, own[i]._labels["features"]))
        alike = [n for n in free if features & set(described.tables[n].features)]
        if len(alike) == 1 and ours[i][0] == theirs[alike[0]][0]:
            numbers[i] = alike[0]
    return numbers


def _tables(
    model: keras.Layer,
    own: list[Table],
    described: Manifest,
    wanted: Sequence[str] | None,
    report: _Report,
) -> list[tuple[Table, int]]:
    def title(name: str, path: str | None) -> str:
        return f"table '{name}'" + (f" of '{path}'" if path and path != name else "")

    numbers, pairs = _table_numbers(model, own, described, report), []
    for i, (table, path) in enumerate(zip(own, naming.table_paths(model, own), strict=True)):
        config = table._config
        if wanted is not None and config.name not in wanted:
            continue
        if i not in numbers:
            report.unrestored.append(title(config.name, path))
        elif (dim := described.tables[numbers[i]].dim) != config.dim:
            report.unrestored.append(
                f"{title(config.name, path)} (dim {config.dim}, saved with {dim})"
            )
        else:
            pairs.append((table, numbers[i]))
    if wanted is None:
        unused = (table for n, table in enumerate(described.tables) if n not in numbers.values())
        report.unused += [title(table.name, table.path) for table in unused]
    return pairs


def _variables(
    model: keras.Layer,
    checkpoint: Checkpoint,
    tables: list[tuple[Table, int]],
    report: _Report,
    with_optimizer: bool,
) -> list[tuple[Any, np.ndarray]]:
    described, values = checkpoint.manifest, dense.saved_values(checkpoint)
    own, count = naming.model_variables(model), described.model_variables
    # Format 1 has no names.
    names = [each.name if described.variables else "" for _, each in own]
    saved = [each.name for each in described.variables[:count]] or [""] * count
    places: dict[int, int] = {}
    guessed = set()
    for mine, theirs in _groups(enumerate(names), enumerate(saved)):
        if len(mine) == len(theirs):
            places.update(zip(mine, theirs, strict=True))
        else:
            shapes = ((i, tuple(own[i][0].shape)) for i in mine)
            places |= _unique_pairs(shapes, ((i, values[i].shape) for i in theirs))
        guessed |= set(mine) if max(len(mine), len(theirs)) > 1 else set()
    nested = _nested_pairs(
        {i: name for i, name in enumerate(names) if i not in places},
        {i: name for i, name in enumerate(saved) if i not in places.values()},
    )
    places |= nested
    guessed |= nested.keys()

    report.unused += [
        f"'{saved[i]}' {values[i].shape}" for i in range(count) if i not in places.values()
    ]
    for i, (variable, _) in enumerate(own):
        if i not in places:
            report.unrestored.append(f"'{variable.path}'")
        elif (shape := values[places[i]].shape) != tuple(variable.shape):
            report.unrestored.append(
                f"'{variable.path}' (shape {tuple(variable.shape)}, saved with {shape})"
            )
            del places[i]
        elif i in guessed:
            report.guessed.append(f"'{variable.path}'")
    pairs = [(own[i][0], values[place]) for i, place in places.items()]

    optimizer = dense.optimizer_of(model)
    if not with_optimizer or optimizer is None or not values[count:]:
        return pairs
    dense.build_optimizer(model)
    owners = places | {len(own) + i: count + number for i, (_, number) in enumerate(tables)}
    named = naming.optimizer_variables(optimizer, model, [table for table, _ in tables])
    slots = _slots([each for _, each in named], described.variables[count:], owners)
    if not slots:
        report.unrestored.append("the state of the model's optimizer")
    fitting = ((named[i][0], values[count + place]) for i, place in slots.items())
    return pairs + [(slot, value) for slot, value in fitting if tuple(slot.shape) == value.shape]


def _slots(
    own: list[SavedVariable], saved: list[SavedVariable], owners: dict[int, int]
) -> dict[int, int]:
    """A slot follows its owner. None fits an optimizer of another kind, whatever its name."""
    kinds = ({(each.name, each.slot_of is None) for each in side} for side in (own, saved))
    if next(kinds) != next(kinds):
        return {}
    ours = [
        (each.name, None if each.slot_of is None else owners.get(each.slot_of, -1)) for each in own
    ]
    groups = _groups(enumerate(ours), enumerate((each.name, each.slot_of) for each in saved))
    return {
        i: place
        for mine, theirs in groups
        if len(mine) == len(theirs)
        for i, place in zip(mine, theirs, strict=True)
    }
