"""A table in Keras's weight files: .keras, .weights.h5 and pickles."""

import json
import warnings
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from mxrec._table import table_state
from mxrec._table.table import Table
from mxrec._tf import keras_internals

# The attribute of a layer's group that lists its features. Keras writes the layer's name beside it.
_FEATURES = "mxrec_features"


def save(table: Table, store: Any) -> None:
    table._check_whole()
    group = keras_internals.h5_group(store)
    if group is not None and table._labels["features"]:
        group.attrs[_FEATURES] = json.dumps(sorted(table._labels["features"]))
    if group is None or keras_internals.is_sharded(store) or not table._config.is_save:
        for name, tensor in table._snapshot().items():
            store[name] = np.asarray(memoryview(tensor))
    else:
        _write_in_pieces(table, group)


def _write_in_pieces(table: Table, group: h5py.Group) -> None:
    """Through the store, the table would be copied whole, and then once more."""
    stats, written = table._stats(), 0
    names = ["pending", *table_state.STRING_FIELDS] if table._config.keep_strings else ["pending"]
    lists: dict[str, list[np.ndarray]] = {name: [] for name in names}
    for piece in table_state.pieces(table, version=int(stats.version)):
        arrays = {name: np.asarray(memoryview(tensor)) for name, tensor in piece.items()}
        for name in (name for name in table_state.row_fields(arrays) if arrays[name].size):
            rows = arrays[name]
            dataset = group.require_dataset(name, (int(stats.keys), *rows.shape[1:]), rows.dtype)
            dataset[written : written + len(rows)] = rows
        written += len(arrays["keys"])
        for name, parts in lists.items():
            parts.append(arrays[name])
    # The last piece has all the other arrays. A rule may have no state at all.
    arrays |= {name: np.concatenate(parts) for name, parts in lists.items()}
    if not arrays["optimizer_state"].shape[1]:
        arrays["optimizer_state"] = np.zeros((written, 0), np.float32)
    for name, array in (arrays | table_state.header(table._config)).items():
        if name not in group:
            group[name] = array


def load(table: Table, store: Any, layer_class: type) -> None:
    if keras_internals.h5_group(store) is not None and table._config.is_save:
        _check_place(table, store, layer_class)
    table._restore_from_tensors(store)


def _check_place(table: Table, store: Any, layer_class: type) -> None:
    """Keras matches layers by their order, and any two tables of one dim would fit each other."""
    group = keras_internals.h5_group(store)
    saved = _labels_in(group)
    saved["name"] = {n for n in saved["name"] if not keras_internals.is_automatic(n, layer_class)}
    for kind, ours in table._labels.items():
        if ours & saved[kind]:
            return
        if not (ours and saved[kind]):
            continue
        problem = (
            f"Table '{table._config.name}' has the {kind} {sorted(ours)}, but the file holds the "
            f"table with the {kind} {sorted(saved[kind])} in its place."
        )
        if any(_holds(file, kind, ours) for file in _files_of(store)):
            raise ValueError(
                f"{problem} Keras's files match layers by order: build the model in the order in "
                "which it was saved, or use mxrec.save_checkpoint, which matches them by name."
            )
        warnings.warn(f"{problem} Those rows are loaded.", stacklevel=2)
        return


def _labels_in(group: h5py.Group) -> dict[str, set[str]]:
    name = {group.attrs["name"]} if "name" in group.attrs else set()
    return {"name": name, "features": set(json.loads(group.attrs.get(_FEATURES, "[]")))}


def _files_of(store: Any) -> Iterator[h5py.File]:
    yield keras_internals.h5_group(store).file
    for path in keras_internals.other_shards(store):
        with h5py.File(path) as file:
            yield file


def _holds(file: h5py.File, kind: str, labels: set[str]) -> bool:
    def is_that_table(_: str, entry: Any) -> bool | None:
        is_table = isinstance(entry, h5py.Group) and "format_version" in entry
        return bool(is_table and labels & _labels_in(entry)[kind]) or None

    return bool(file.visititems(is_that_table))
