"""Keeps a live export at the newest good checkpoint of a trainer's directory."""

import contextlib
import logging
import time
from typing import Any

import numpy as np
import tensorflow as tf

from mxrec import errors
from mxrec._checkpoint import arrays, erasures, files, manifest
from mxrec._checkpoint.directory import Checkpoint, Directory, State, locate
from mxrec._keras.matching.naming import variable_part
from mxrec._keras.saving import dense
from mxrec._keras.saving.catching_up import CatchUp
from mxrec._keras.saving.plan import require_all
from mxrec._serve.model import Model
from mxrec._table import table_state
from mxrec._table.core import TableCore
from mxrec._table.retrieval import strings_lacking

_log = logging.getLogger("mxrec.serve")
_WAY_OUT = "If the model has changed, export it again and restart the server."
# What is wrong with a checkpoint itself. Any other failure says nothing about it.
_FAULTS = errors.DataLossError, tf.errors.InvalidArgumentError, ValueError
# The newest checkpoint may be mended, so it is read again, but only for this share of the time.
_RETRY_SHARE, _LEAST_RETRY_SECONDS = 0.05, 5.0

# A checkpoint's folder, and when its manifest was written. An erase writes that anew.
_Mark = tuple[str, int | None]


class Follower:
    """Each `poll` brings the model up to date.

    Attributes:
        passed_over: How many checkpoints it has refused.
        problem: Why the model lacks the directory's newest checkpoint, or None if it has that.
    """

    def __init__(self, model: Model, path: str) -> None:
        if model.description.live is None:
            raise ValueError(
                "This export has fixed rows, so it cannot follow checkpoints. Write it with "
                "mxrec.export_model(..., live=True)."
            )
        self._model, self._live, self._path = model, model.description.live, path
        pairs = zip(model.tables, model.description.tables, strict=True)
        self._tables = {table: each.identity for table, each in pairs if each.identity}
        self._held: _Mark | None = None
        self._refused: dict[_Mark, tuple[str, float]] = {}  # the reason, and when to try again
        self._bad_record: str | None = None  # why an erasure cannot be read
        self.passed_over = 0
        self.problem: str | None = None

    def poll(self) -> None:
        """Takes up what is new. A failure is reported, and leaves the model as it was."""
        try:
            store, only = locate(self._path)
            problem = self._catch_up(store, only)
            if not self._model.has_rows:
                self._model.load_rows()
            if removals := self._removals(store, [table.erased for table in self._tables]):
                with self._model.changing():
                    _erase(removals)
            if not problem and (problem := self._bad_record) not in (None, self.problem):
                _log.warning(problem)
        except (errors.OpError, MemoryError) as error:
            if isinstance(error, errors.DataLossError) and not self._model.has_rows:
                raise  # The export itself is damaged.
            problem = f"Cannot follow {self._path}: {getattr(error, 'message', 'out of memory')}"
            if problem != self.problem:
                _log.warning(problem)
        self.problem = problem

    def _catch_up(self, store: Directory, only: str | None) -> str | None:
        """Tries the newest checkpoint, and then older ones, but none before the one it holds."""
        problem = None
        for name in [only] if only else store.finished():
            mark = _mark_of(store, name)
            if mark == self._held or (problem and self._is_behind(store, mark)):
                return problem
            reason, retry_at = self._refused.get(mark, (None, 0))
            is_due = reason is None or (problem is None and time.monotonic() > retry_at)
            if is_due and (reason := self._try(store, mark)) is None:
                return problem
            problem = problem or reason
        if problem is None and (problem := f"{self._path} holds no checkpoint.") != self.problem:
            _log.warning("%s Waiting for one.", problem)
        return problem

    def _is_behind(self, store: Directory, mark: _Mark) -> bool:
        """Returns whether a checkpoint is older than the one that is held, or than the export."""
        if self._held:
            return (len(mark[0]), mark[0]) < (len(self._held[0]), self._held[0])
        with contextlib.suppress(errors.DataLossError):
            return manifest.read(store.folder(mark[0])).step < (self._model.description.step or 0)
        return False

    def _try(self, store: Directory, mark: _Mark) -> str | None:
        """Returns why the checkpoint is passed over, or None if the model has taken it."""
        name, start = mark[0], time.monotonic()
        try:
            self._take(store, Checkpoint.at(store.folder(name)))
        except _FAULTS as error:
            if store.state(name) is not State.FINISHED or _mark_of(store, name) != mark:
                message = f"{name} was pruned or rewritten while it was being read."
                raise errors.AbortedError(None, None, message) from error
            reason = f"Passed over {store.folder(name)}: {getattr(error, 'message', error)}"
            if mark not in self._refused:
                self.passed_over += 1
                _log.warning(reason)
            pause = max((time.monotonic() - start) / _RETRY_SHARE, _LEAST_RETRY_SECONDS)
            present = set(store.names())
            self._refused = {x: y for x, y in self._refused.items() if x[0] in present}
            self._refused[mark] = reason, time.monotonic() + pause
            return reason
        self._held = mark
        _log.info("Serving step %d, from %s.", self._model.step, store.folder(name))
        return None

    def _take(self, store: Directory, newest: Checkpoint) -> None:
        """Reads and checks everything first, so that requests wait only for the change itself."""
        saved, model = newest.manifest, self._model
        if not saved.finite:
            raise ValueError("Its dense weights, or their optimizer's state, are not finite.")
        pairs, values = self._match_tables(saved), self._match_variables(newest)
        self._check_vocabularies(saved)
        catch_up = CatchUp(store, newest, pairs, rows_only=True, partly=False)
        for table in catch_up.incoming():
            self._check_rows(table)
        if any(lost.startswith("the exact values") for lost in catch_up.lost()):
            raise ValueError(f"A table has another row_dtype than in the export. {_WAY_OUT}")
        removals = self._removals(store, [frozenset(saved.erased)] * len(self._tables))
        if not model.has_rows and len(self._tables) < len(model.tables):
            model.load_rows()
        with model.changing():
            catch_up.apply(whole_model=False, with_rates=False)
            _erase(removals)
            for variable, value in values:
                tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)
            model.step, model.saved_at, model.has_rows = saved.step, newest.changed[0] / 1e9, True

    def _check_rows(self, table: TableCore) -> None:
        described = self._model.description.tables
        reads_strings = any(each.reads_strings for each in described if each.name == table.name)
        for piece in table_state.pieces(table, rows_only=True, strings=reads_strings):
            if not np.isfinite(arrays.values_of(piece)).all():
                raise ValueError(f"Table '{table.name}' has a row that is not finite.")
            if lacking := len(piece["keys"]) - len(piece.get("string_keys", piece["keys"])):
                raise strings_lacking(table.name, lacking)

    def _match_tables(self, saved: manifest.Manifest) -> list[tuple[TableCore, int]]:
        rules, tables = self._live.rules, list(self._tables)
        own, theirs = ([*map(rules.table_part, x)] for x in (self._tables.values(), saved.tables))
        require_all(own, theirs, numbers := rules.match(own, theirs), "tables", _WAY_OUT)
        for i, number in numbers.items():
            _check_shapes(own[i], theirs[number])
        return [(tables[i], number) for i, number in numbers.items()]

    def _match_variables(self, checkpoint: Checkpoint) -> list[tuple[tf.Variable, tf.Tensor]]:
        described, values = checkpoint.manifest.variables, dense.read(checkpoint).model
        if values and not described:
            raise ValueError("It is of format 1, which names no weights. Restore and save it.")
        own = self._live.variables
        saved = [
            variable_part(each.name, each.clues, value.shape)
            for each, value in zip(described, values, strict=False)
        ]
        places, found = self._live.rules.match(own, saved), []
        require_all(own, saved, places, "dense variables", _WAY_OUT)
        for i, place in places.items():
            _check_shapes(own[i], saved[place])
            variable, value = self._model.dense[i], values[place]
            # Checkpoints before format 3 do not say whether they are finite.
            if variable.dtype.is_floating and dense.has_diverged(value, variable.trainable):
                raise ValueError(f"The variable {own[i].title} is not finite.")
            found.append((variable, tf.cast(value, variable.dtype)))
        return found

    def _check_vocabularies(self, saved: manifest.Manifest) -> None:
        """The graph holds them, so it cannot take up another, or even new words."""
        own, theirs = self._live.vocabularies, saved.vocabularies
        places = self._live.rules.match(*([each.part for each in x] for x in (own, theirs)))
        for place, each in enumerate(theirs):
            alike = [own[i] for i in places if places[i] == place] or own
            if not any((x.size, x.crc32) == (each.size, each.crc32) for x in alike):
                raise ValueError(f"The vocabulary of {each.part.title} has changed. {_WAY_OUT}")
        # Only a checkpoint that has a lineage is of a format that has vocabularies.
        for each in own if saved.lineage else ():
            if not any((x.size, x.crc32) == (each.size, each.crc32) for x in theirs):
                raise ValueError(f"It lacks the vocabulary of {each.part.title}. {_WAY_OUT}")

    def _removals(self, store: Directory, done: list[frozenset[int]]) -> list[Any]:
        """Returns the erasures that each table lacks, if it reflects those that are `done`.

        An erase takes long to rewrite every checkpoint, and the one that is served may be gone.
        """
        tables, found, self._bad_record = list(self._tables), [], None
        for number in erasures.ids_in(store.path):
            if all(number in each for each in done):
                continue
            try:
                erasure = erasures.read(store.path, number)
            except errors.DataLossError as error:
                self._bad_record = error.message
                continue
            places = erasure.places_in(list(self._tables.values()))
            for i in (i for i in range(len(tables)) if erasure.id not in done[i]):
                keys = erasure.sorted_keys() if i in places else np.zeros(0, np.int64)
                found.append((tables[i], erasure.id, keys))
        return found


def _erase(removals: list[Any]) -> None:
    for table, erasure, keys in removals:
        table.remove(keys)
        table.erased |= {erasure}


def _check_shapes(own: Any, saved: Any) -> None:
    if list(own.shape) != list(saved.shape):
        raise ValueError(
            f"The export's {own.title} has shape {tuple(own.shape)}, but was saved with "
            f"{tuple(saved.shape)}. {_WAY_OUT}"
        )


def _mark_of(store: Directory, name: str) -> _Mark:
    found = files.status(f"{store.folder(name)}/{manifest.NAME}")
    return name, found.changed if found else None
