"""The variables of a model and its optimizer, to and from a checkpoint."""

import collections
import warnings
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mxrec._saving import blocks, naming
from mxrec._saving.directory import DENSE, Checkpoint
from mxrec._saving.manifest import SavedVariable
from mxrec._table.table import Table

_OTHER_MODEL = (
    "Build the same model first, with the same names for its layers, or pass skip_mismatch=True, "
    "or name the tables to restore in `tables`."
)
_OTHER_OPTIMIZER = (
    "To train on with another optimizer, or other trainable layers, restore before you compile."
)


def optimizer_of(model: keras.Layer) -> Any:
    return getattr(model, "optimizer", None)


def write(
    folder: str, model: keras.Layer, tables: list[Table]
) -> tuple[blocks.File, int, list[SavedVariable]]:
    """Returns the last three fields of the manifest."""
    named, optimizer = naming.model_variables(model), optimizer_of(model)
    count = len(named)
    if optimizer is not None and optimizer.built:
        named += naming.optimizer_variables(optimizer, model, tables)
    file = blocks.write(folder, DENSE, ({"value": variable.numpy()} for variable, _ in named))
    return file, count, [name for _, name in named]


def saved_values(checkpoint: Checkpoint) -> list[np.ndarray]:
    return [block["value"] for block in blocks.read(checkpoint.folder, checkpoint.manifest.dense)]


def read(
    model: keras.Layer,
    checkpoint: Checkpoint,
    tables: list[tuple[Table, int]],
    with_optimizer: bool,
) -> list[tuple[Any, np.ndarray]]:
    """Each variable with its saved value. `tables` come with their numbers in the checkpoint."""
    values = saved_values(checkpoint)
    count, saved = checkpoint.manifest.model_variables, checkpoint.manifest.variables
    own, optimizer = naming.model_variables(model), optimizer_of(model)
    names, variables = [each.name for _, each in own], [variable for variable, _ in own]
    places = list(range(count))
    if saved:
        ours, theirs = (
            [(naming.without_numbers(name), name) for name in side]
            for side in (names, [each.name for each in saved[:count]])
        )
        places = _places(_renamed(ours, theirs), theirs, "model", _OTHER_MODEL)
    pairs = _paired(variables, [values[i] for i in places], "model", _OTHER_MODEL)

    if with_optimizer and optimizer is not None and values[count:]:
        build_optimizer(model)
        slots, states = optimizer.variables, values[count:]
        if saved:
            named = naming.optimizer_variables(optimizer, model, [table for table, _ in tables])
            # A slot follows its owner, wherever that was found.
            owners = [each.name for each in saved[:count]]
            owners += [table.name for table in checkpoint.manifest.tables]
            places += [count + number for _, number in tables]
            ours = [_slot(each, places, owners) for _, each in named]
            theirs = [_slot(each, range(len(owners)), owners) for each in saved[count:]]
            slots = [slot for slot, _ in named]
            states = [states[i] for i in _places(ours, theirs, "optimizer", _OTHER_OPTIMIZER)]
        pairs += _paired(slots, states, "optimizer", _OTHER_OPTIMIZER)
    if not saved:
        _warn_of_order(checkpoint.folder, variables, names)
    return pairs


def _renamed(own: list[Any], saved: list[Any]) -> list[Any]:
    """`own` under their saved names, if all that has changed is the names of some layers."""
    places = naming.match(own, saved)
    unsaved = [i for i, place in enumerate(places) if place is None]
    in_place = all(place in (i, None) for i, place in enumerate(places))
    if not (unsaved and in_place and len(own) == len(saved)):
        return own
    warnings.warn(
        f"The checkpoint has no {_some([own[i][1] for i in unsaved])}. They are matched by order, "
        f"and get the values of {_some([saved[i][1] for i in unsaved])}.",
        stacklevel=2,
    )
    return saved


def _slot(slot: SavedVariable, places: Any, owners: list[str]) -> tuple[Any, str]:
    if slot.slot_of is None:
        return slot.name, slot.name
    place = places[slot.slot_of]
    return (place, slot.name), f"{slot.name} of {owners[place]}"


def _places(own: list[Any], saved: list[Any], owner: str, way_out: str) -> list[int]:
    places = naming.match(own, saved)
    found = [place for place in places if place is not None]
    if not len(found) == len(own) == len(saved):
        unsaved = [name for (_, name), place in zip(own, places, strict=True) if place is None]
        unused = [saved[place][1] for place in sorted(set(range(len(saved))) - set(found))]
        raise ValueError(
            f"The {owner} has {len(own)} dense variables, and was saved with {len(saved)}. Only "
            f"the {owner} has: {_some(unsaved)}. Only the checkpoint has: {_some(unused)}. "
            + way_out
        )
    return found


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 6} more" if len(names) > 6 else ""
    return (", ".join(map(repr, names[:6])) or "none") + more


def _paired(variables: list[Any], values: list[np.ndarray], owner: str, way_out: str) -> list[Any]:
    if len(variables) != len(values):
        raise ValueError(
            f"The {owner} has {len(variables)} dense variables, but was saved with {len(values)}. "
            + way_out
        )
    for variable, value in zip(variables, values, strict=True):
        if tuple(variable.shape) != value.shape:
            raise ValueError(
                f"The {owner}'s variable '{variable.path}' has shape {tuple(variable.shape)}, but "
                f"was saved with {value.shape}. {way_out}"
            )
    return list(zip(variables, values, strict=True))


def _warn_of_order(folder: str, variables: list[Any], names: list[str]) -> None:
    """Format 1 has no names, so only their shapes show that two layers have changed places."""
    alike = collections.defaultdict(set)
    for variable, name in zip(variables, names, strict=True):
        alike[tuple(variable.shape), name.rpartition("/")[2]].add(name)
    if doubtful := sorted(name for group in alike.values() if len(group) > 1 for name in group):
        warnings.warn(
            f"{folder} is of format version 1, which holds no names of dense weights. They are "
            f"matched by order, and it cannot be checked that {_some(doubtful)} are in the order "
            "in which they were saved. Build the model just as it was, and save it again.",
            stacklevel=2,
        )


def build_optimizer(model: keras.Layer) -> None:
    if not model.optimizer.built:
        with getattr(model, "distribute_strategy", tf.distribute.get_strategy()).scope():
            model.optimizer.build(model.trainable_variables)
