"""Saves and loads a table in Keras's weight files: .keras, .weights.h5 and pickles."""

import json
import re
from typing import Any

import h5py
import numpy as np

from mxrec._checkpoint import arrays
from mxrec._keras.matching import by_position
from mxrec._table import table_state
from mxrec._table.core import TableCore
from mxrec._tf import keras_internals

# The attribute of a layer's group that lists its features. Keras writes the layer's name beside it.
_FEATURES = "mxrec_features"


def save(table: TableCore, store: Any) -> None:
    table.check_whole()
    group = keras_internals.h5_group(store)
    if group is not None and table.labels["features"]:
        group.attrs[_FEATURES] = json.dumps(sorted(table.labels["features"]))
    if group is None or keras_internals.is_sharded(store) or not table.config.is_save:
        for name, tensor in table_state.save(table).items():
            store[name] = np.asarray(memoryview(tensor))
    else:
        _write_in_pieces(table, group)


def _write_in_pieces(table: TableCore, group: h5py.Group) -> None:
    """Writes the table straight to HDF5. Keras's store would make two whole copies of it."""
    stats, written = table.stats(), 0
    names = ["pending", *arrays.STRING_FIELDS] if table.config.storage.keep_strings else ["pending"]
    lists: dict[str, list[np.ndarray]] = {name: [] for name in names}
    for piece in table_state.pieces(table, version=int(stats.version)):
        last = {name: np.asarray(memoryview(tensor)) for name, tensor in piece.items()}
        for name in (name for name in arrays.row_fields(last) if last[name].size):
            rows = last[name]
            dataset = group.require_dataset(name, (int(stats.keys), *rows.shape[1:]), rows.dtype)
            dataset[written : written + len(rows)] = rows
        written += len(last["keys"])
        for name, parts in lists.items():
            parts.append(last[name])
    # The remaining arrays come from the last piece. An update rule may have no state at all.
    last |= {name: np.concatenate(parts) for name, parts in lists.items()}
    if not last["optimizer_state"].shape[1]:
        last["optimizer_state"] = np.zeros((written, 0), np.float32)
    for name, array in (last | table_state.header(table.config)).items():
        if name not in group:
            group[name] = array


def load(table: TableCore, store: Any, layer_class: type) -> None:
    is_checked = table.is_matched or not table.config.is_save
    if keras_internals.h5_group(store) is not None and not is_checked:
        _check_place(table, keras_internals.h5_group(store), layer_class)
    table.restore(store)


def _check_place(table: TableCore, group: h5py.Group, layer_class: type) -> None:
    """Raises if the file has another table in this one's place, judging by name and features.

    This is for files from before release 0.3, which lack the description that by_position.py uses.
    """
    saved = _labels_in(group)
    saved["name"] = {n for n in saved["name"] if not keras_internals.is_automatic(n, layer_class)}
    for kind, ours in table.labels.items():
        # A table may be named after a layer that Keras has numbered, as in `block_2_items`.
        if {re.sub(r"_\d+_", "_", x) for x in ours} & {
            re.sub(r"_\d+_", "_", x) for x in saved[kind]
        }:
            return
        if ours and saved[kind]:
            raise ValueError(
                f"Table '{table.name}' has the {kind} {sorted(ours)}, but the file holds "
                f"the table with the {kind} {sorted(saved[kind])} in its place. "
                f"{by_position.WAY_OUT}"
            )


def _labels_in(group: h5py.Group) -> dict[str, set[str]]:
    name = {group.attrs["name"]} if "name" in group.attrs else set()
    return {"name": name, "features": set(json.loads(group.attrs.get(_FEATURES, "[]")))}
