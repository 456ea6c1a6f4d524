"""Reads a table that Ascend RecSDK saved.

Each kind of array has a folder. A rank writes `slice_R.data` there, and RecSDK may then join those
into `slice.data`, which alone has its shape in `slice.attribute`.
"""

import contextlib
import dataclasses
import os
import posixpath
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from mxrec._base import arguments
from mxrec._checkpoint import files
from mxrec._config.table_config import TableConfig
from mxrec._table import table_state
from mxrec._table.core import TableCore
from mxrec._tf.library import ops

_CHUNK_BYTES = 8 << 20
_JOINED = "slice.data"
_SLICE = re.compile(r"slice(?:_(\d+))?\.data")
_SAVE = re.compile(r"sparse-model-(\d{1,18})/[^/]+$")
_SSD_FOLDER = re.compile(r"ssd_sparse_model_rank_\d+")
# For each rule, the folders of its state vectors, in the order of cc/core/optimizers/optimizers.h.
_STATE_FOLDERS = {
    "adagrad": ["Adagrad_accumulator"],
    "adam": ["LazyAdam_momentum", "LazyAdam_velocity"],
    "ftrl": ["ftrl_accum", "ftrl_linear"],
}


@dataclasses.dataclass(frozen=True)
class _Slice:
    count: int
    keys: str
    matrices: list[str]  # the rows, and then each vector of optimizer state


def import_into(table: TableCore, directory: Any, step: Any, skip_mismatch: Any) -> None:
    """Does the work of `Table.import_recsdk`."""
    step = arguments.optional_integer("step", step, low=0)
    saved = _SavedTable(directory, table.config, table_state.rule_of(table), step)
    if saved.left_out and not arguments.boolean("skip_mismatch", skip_mismatch):
        raise ValueError(
            f"Table '{table.name}' cannot import {' Nor '.join(saved.left_out)} To import the "
            "rest, pass skip_mismatch=True."
        )
    staged = table.copy(table.config)
    saved.read_into(staged)
    if excess := int(staged.stats().evicted - table.stats().evicted):
        size, argument = table.config.capacity
        message = (
            f"Table '{table.name}' has {argument}={size}, and an import evicts no key. Raise that "
            f"size, or shrink the table by {excess:,} keys."
        )
        raise tf.errors.ResourceExhaustedError(None, None, message)
    table.adopt(staged)


class _SavedTable:
    """A table's folder, whose files have proved to fit each other and the config."""

    def __init__(
        self, directory: str | os.PathLike[str], config: TableConfig, rule: str, step: int | None
    ) -> None:
        """`rule` is the one whose state the table holds now."""
        folder = files.path_of(directory).rstrip("/")
        entries = files.entries(folder)
        if config.optimizer.follows and rule == "sgd":  # It holds none, and can take any.
            saved = (name for name, state in _STATE_FOLDERS.items() if set(state) <= set(entries))
            rule = next(saved, rule)
        self._rule, state = rule, _STATE_FOLDERS.get(rule, [])
        self.left_out: list[str] = []  # a sentence for each part that cannot be read
        if step is None and (named := _SAVE.search(_absolute(folder))):
            step = int(named[1])
        # A table that follows takes its count from the model's optimizer.
        self._step = None if config.optimizer.follows else step
        known = {name for names in _STATE_FOLDERS.values() for name in names}
        if not set(state) <= set(entries):
            state = []
        if others := sorted(known & set(entries) - set(state)):
            rules = "; ".join(f"{' and '.join(x)} by {name}" for name, x in _STATE_FOLDERS.items())
            self.left_out.append(
                f"{', '.join(others)} in {folder}. The table's optimizer is {rule}, and optimizer "
                f"state is read only by its own rule: {rules}."
            )
        if rule == "adam" and state and self._step is None:
            way_out = (
                "Give the table an `optimizer` of its own"
                if config.optimizer.follows
                else "Pass `step`"
            )
            self.left_out.append(f"Adam's moments without their step count. {way_out}.")
            state = []
        if on_ssd := _ssd_folders(folder):
            self.left_out.append(f"{', '.join(on_ssd)}, where RecSDK keeps rows that were on SSD.")
        kinds = ["key", "embedding", *state]
        listed = {kind: files.entries(f"{folder}/{kind}") for kind in kinds}
        matches = filter(None, map(_SLICE.fullmatch, set().union(*listed.values())))
        names = [match[0] for match in sorted(matches, key=lambda match: int(match[1] or -1))]
        self._slices = [
            _slice(folder, kinds, name, config.name, config.dim) for name in names or [_JOINED]
        ]
        unknown = sorted(
            name for name in set(entries) - {*kinds, *known} if not _SSD_FOLDER.fullmatch(name)
        )
        unknown += [
            f"{kind}/{name}"
            for kind in kinds
            for name in sorted(listed[kind])
            if name.replace(".attribute", ".data") not in names
        ]
        # Hidden files are those of file managers and the like.
        if unknown := [name for name in unknown if not posixpath.basename(name).startswith(".")]:
            self.left_out.append(f"{', '.join(unknown)} in {folder}, which it does not know.")

    def read_into(self, table: TableCore) -> None:
        """Assigns the rows that belong on this rank."""
        config = table.config
        for each in self._slices:
            for keys, values, *vectors in _chunks(each, config.dim):
                own = np.arange(len(keys))[table.owns(keys)]
                own = own[keys[own] != config.padding.padding_idx]
                ops.mxrec_table_assign(table.handle, keys[own], values[own])
                if vectors:
                    rows = {"keys": keys[own], "values": values[own]}
                    state = np.hstack(vectors)[own]
                    table_state.set_rows(table, self._rule, None, **rows, optimizer_state=state)
        if self._step is not None and len(self._slices[0].matrices) > 1:
            table_state.set_rows(table, table_state.rule_of(table), self._step)


def _slice(folder: str, kinds: list[str], name: str, table_name: str, dim: int) -> _Slice:
    """Checks that the files of one name hold as many rows as keys."""
    keys, *matrices = (f"{folder}/{kind}/{name}" for kind in kinds)
    if name == _JOINED:
        count = _attributes(keys, fields=2, item_bytes=8)[0]
    else:
        count, rest = divmod(files.required(keys).bytes, 8)
        if rest:
            raise files.damaged(keys, "does not hold a whole number of int64 keys")
    for path in matrices:
        if name == _JOINED:
            rows, saved_dim, _ = _attributes(path, fields=3, item_bytes=4)
            if rows != count:
                raise files.damaged(path, f"has {rows} rows, but {keys} has {count} keys")
        else:
            size = files.required(path).bytes
            saved_dim = size // (4 * count) if count else dim
            if size != 4 * count * saved_dim or not saved_dim:
                raise files.damaged(path, f"has {size} bytes, but {keys} has {count} keys")
        if saved_dim != dim:
            raise ValueError(
                f"Table '{table_name}' has dim={dim}, but {path} has dim={saved_dim}. Create the "
                "layer with the saved dim."
            )
    return _Slice(count, keys, matrices)


def _attributes(data: str, fields: int, item_bytes: int) -> list[int]:
    """A data file's shape, and then the bytes of an item."""
    path = data.removesuffix("data") + "attribute"
    if (size := files.required(path).bytes) != 8 * fields:
        raise files.damaged(
            path, f"has {size} bytes, where {fields} int64 values take {8 * fields}"
        )
    with files.reading(path) as file:
        attributes = np.frombuffer(file.read(), "<i8").tolist()
    if attributes[-1] != item_bytes or min(attributes) < 0:
        raise files.damaged(path, f"holds {attributes}, not a shape followed by {item_bytes}")
    if (size := files.required(data).bytes) != np.prod(attributes, dtype=object):
        raise files.damaged(data, f"has {size} bytes, but {path} gives the sizes {attributes}")
    return attributes


def _chunks(part: _Slice, dim: int) -> Iterator[list[np.ndarray]]:
    """Keys, and their rows of each matrix."""
    step = 1 + _CHUNK_BYTES // (8 + 4 * dim * len(part.matrices))
    with contextlib.ExitStack() as stack:
        keys, *matrices = (
            stack.enter_context(files.reading(path)) for path in (part.keys, *part.matrices)
        )
        for start in range(0, part.count, step):
            rows = min(step, part.count - start)
            yield [
                np.frombuffer(keys.read(8 * rows), "<i8"),
                *(
                    np.frombuffer(f.read(4 * dim * rows), "<f4").reshape(rows, dim)
                    for f in matrices
                ),
            ]


def _absolute(folder: str) -> str:
    return os.path.abspath(name) if (name := files.local(folder)) else folder


def _ssd_folders(folder: str) -> list[str]:
    """They lie in `ssd_data_path`, by default the job's working directory, so often above."""
    folder, found = _absolute(folder), set()
    for _ in ("table", "save", "directory of saves", "its parent"):
        with contextlib.suppress(tf.errors.OpError):  # The user may not be able to list a parent.
            names = filter(_SSD_FOLDER.fullmatch, files.entries(folder))
            found |= {posixpath.join(folder, name) for name in names}
        folder = posixpath.dirname(folder)
    return sorted(found)
