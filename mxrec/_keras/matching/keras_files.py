"""Describes a model in Keras's weight files, and checks that on load. See by_position.py."""

import contextvars
from collections.abc import Callable
from typing import Any

import keras

from mxrec._base.runtime import set_to
from mxrec._keras.matching import by_position
from mxrec._keras.matching.naming import saved_tables_of
from mxrec._tf import keras_internals

# The attribute of the HDF5 file that describes the model.
ATTRIBUTE = "mxrec_parts"

# While `_groups` has Keras walk a model without a file, this collects each object that Keras
# reaches, with the path of its HDF5 group.
_walk: contextvars.ContextVar[list[tuple[Any, str]] | None] = contextvars.ContextVar(
    "walk", default=None
)


def _groups(model: keras.Layer) -> list[tuple[Any, str]]:
    found: list[tuple[Any, str]] = []
    with set_to(_walk, found):
        keras_internals.saving_lib._save_state(model, None, None, "", set())
    return found


def _positions(groups: list[tuple[Any, str]]) -> dict[int, str]:
    layers = ((layer, group) for layer, group in groups if isinstance(layer, keras.Layer))
    return {
        id(variable): f"{group}/{number}"
        for layer, group in layers
        for number, variable in enumerate(keras_internals.own_variables(layer))
    }


def _is_model_with_tables(saveable: Any, weights_store: Any, inner_path: str) -> bool:
    is_root = inner_path == "" and weights_store is not None and isinstance(saveable, keras.Layer)
    return is_root and bool(saved_tables_of(saveable))


def describe_model(
    stock: Callable[..., Any],
    saveable: Any,
    weights_store: Any,
    assets_store: Any,
    inner_path: str,
    visited_saveables: set[int],
) -> None:
    """Adds the model's description to the file that Keras is writing.

    Keras's weight files do not say which inputs, features or towers a layer had.
    """
    if (walk := _walk.get()) is not None:
        walk += [] if id(saveable) in visited_saveables else [(saveable, inner_path)]
    elif _is_model_with_tables(saveable, weights_store, inner_path):
        description = by_position.describe(saveable, _positions(_groups(saveable)))
        weights_store.h5_file.attrs[ATTRIBUTE] = description
    stock(saveable, weights_store, assets_store, inner_path, visited_saveables)


def check_model(
    stock: Callable[..., Any],
    saveable: Any,
    weights_store: Any,
    assets_store: Any,
    inner_path: str,
    **state: Any,
) -> None:
    """Checks the file's description against the model, and then lets Keras load the weights.

    Keras matches layers by order alone. Nor does it tell a table whether the model's optimizer was
    restored, so this function restores the tables' learning rates if it was.
    """
    if not _is_model_with_tables(saveable, weights_store, inner_path):
        return stock(saveable, weights_store, assets_store, inner_path, **state)
    skipped, groups = set(state["visited_saveables"] or ()), _groups(saveable)
    groups = [(part, group) for part, group in groups if id(part) not in skipped]
    if description := weights_store.h5_file.attrs.get(ATTRIBUTE):
        faults = by_position.misplaced(saveable, _positions(groups), description)
        if faults and not state.get("skip_mismatch"):
            raise by_position.refusal(faults)
        _skip(faults, groups, state)
    tables = saved_tables_of(saveable)
    for table in tables:
        table.saved_rate, table.is_matched = None, bool(description)
    try:
        stock(saveable, weights_store, assets_store, inner_path, **state)
    finally:
        for table in tables:
            table.is_matched = False
    optimizer: Any = getattr(saveable, "optimizer", None)
    for group in (group for part, group in groups if part is optimizer):
        if len(weights_store.get(group).keys()) == len(optimizer.variables):
            for table in tables:
                table.take_saved_rate()


def _skip(
    faults: list[tuple[Any, str]], groups: list[tuple[Any, str]], state: dict[str, Any]
) -> None:
    """Marks misplaced layers as visited and failed, so that Keras skips and reports them."""
    by_variable = {id(variable): (variable, fault) for variable, fault in faults}
    for layer in (layer for layer, _ in groups if isinstance(layer, keras.Layer)):
        own = map(id, keras_internals.own_variables(layer))
        if found := [by_variable[key] for key in own if key in by_variable]:
            state["visited_saveables"].add(id(layer))
            state["failed_saveables"].add(id(layer))
            state["error_msgs"][id(layer)] = layer, by_position.refusal(found)
