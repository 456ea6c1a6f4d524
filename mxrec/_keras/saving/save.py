"""`save_checkpoint`."""

import contextlib
import math
import os
import threading
from concurrent.futures import CancelledError
from typing import Any

import keras
import msgspec
import tensorflow as tf

from mxrec._base import arguments, progress
from mxrec._checkpoint import erasures, files, folder_lock, manifest, parent
from mxrec._checkpoint.directory import Directory, State
from mxrec._checkpoint.manifest import Manifest, SavedTable, Shard
from mxrec._comm import together
from mxrec._keras.matching.naming import Names, saved_tables_of
from mxrec._keras.saving import background, between_steps, dense, lineage
from mxrec._keras.saving.dense import optimizer_of
from mxrec._keras.saving.snapshots import Snapshots
from mxrec._keras.training import averaging
from mxrec._table import table_state
from mxrec._table.core import Baseline, TableCore
from mxrec._tf import keras_internals

# A restore reads every delta since the last full checkpoint, and none of them can be deleted.
MOST_DELTAS = 64

_OP = background.OP


def save_checkpoint(
    model: keras.Layer,
    directory: str | os.PathLike[str],
    *,
    delta: bool = False,
    max_to_keep: int | None = 3,
) -> str:
    """Saves a model's tables, dense weights and optimizer, in bounded memory and atomically.

    Under mpirun every rank calls it, with a directory that all of them share.

    Args:
        model: A built model or layer.
        directory: Where the checkpoints lie: a local folder, or a URL such as `s3://bucket/run`.
        delta: Save only the rows changed and the keys removed since the directory's newest
            checkpoint. The save is a full one if this model did not save or restore that
            checkpoint last, if that one is damaged, and after 64 deltas in a row.
        max_to_keep: How many of this model's newest checkpoints stay, with those that they build on
            and its last finite one. None keeps all. Those of other runs always stay, unless this
            model was restored from them.

    Returns:
        The new checkpoint's folder.

    Raises:
        tf.errors.AbortedError: If another process is saving to the directory.
        tf.errors.FailedPreconditionError: If another thread trains the model meanwhile.
        ValueError: If the model was restored from the directory, and would save less than it read.
    """
    delta, max_to_keep = arguments.boolean("delta", delta), check_max_to_keep(max_to_keep)
    save = begin_save(model, files.path_of(directory), delta, max_to_keep, in_background=False)
    with progress.shown("Saving", "rows"):
        progress.expect(save.rows, "rows")
        background.run(save)
    return save.folder


def begin_save(
    model: keras.Layer, directory: str, delta: bool, max_to_keep: int | None, in_background: bool
) -> "Save":
    """Does all that needs the model to stand still. The caller must run or start the result."""
    store, tables = Directory(directory), saved_tables(model)
    if together.rank_and_size()[1] > 1 and keras_internals.is_accumulating(optimizer_of(model)):
        names = [table.name for table in tables]
        raise RuntimeError(
            f"Under mpirun the tables {names} cannot be saved in the middle of a gradient "
            "accumulation. Save after a multiple of gradient_accumulation_steps, as the Checkpoint "
            "callback does."
        )
    background.finish()
    watch = together.on_every_rank(_OP, lambda: between_steps.Watch(model, "saved"))
    averaging.check_model(model)
    save = Save(model, tables, store, max_to_keep)
    save.begin(delta, in_background, watch)
    return save


def check_max_to_keep(value: Any) -> int | None:
    return arguments.optional_integer("max_to_keep", value, low=1)


def saved_tables(model: keras.Layer) -> list[TableCore]:
    if not isinstance(model, keras.Layer):
        raise TypeError(f"`model` must be a Keras model or layer. Received: {model!r}")
    if not tf.executing_eagerly():
        raise RuntimeError("Checkpoints are saved and restored eagerly, outside tf.function.")
    return saved_tables_of(model)


class Save:
    """One save. Only rank 0 looks at the directory and changes what else is in it."""

    def __init__(
        self, model: keras.Layer, tables: list[TableCore], store: Directory, max_to_keep: int | None
    ) -> None:
        self._model, self._tables, self._store, self._keep = model, tables, store, max_to_keep
        self._names = Names(model)
        self._paths = list(map(self._names.table_path, tables))
        history = lineage.history_of(model)
        self._leftovers = leftovers = history.leftovers_at(lineage.steps_of(model, tables))
        if leftovers and leftovers.lost and leftovers.directory == lineage.key_of(store.path):
            raise ValueError(
                f"The model was restored from {store.path} without {', '.join(leftovers.lost)}, "
                "which a job that resumes from this save would lack. Build the model as it was "
                "saved, save it to another directory, or restore it with skip_mismatch=True."
            )
        self._lineage = history.next_lineage(store.path)
        self._stats = [table.stats() for table in tables]
        self._name, self._id = "", manifest.new_id()
        self._older: dict[str, State] = {}
        self._finite = together.all_gather(_OP, dense.is_finite(model))[0]
        self._surplus: list[str] = []
        self._rank = together.rank_and_size()[0]
        self._lock, self._snapshots = contextlib.ExitStack(), Snapshots([], self._id, self._rank)
        self._is_committed = False
        self.stop = threading.Event()

    @property
    def folder(self) -> str:
        return self._store.folder(self._name)

    @property
    def rows(self) -> int:
        return sum(int(stats.keys) for stats in self._stats)

    def begin(self, delta: bool, in_background: bool, watch: between_steps.Watch) -> None:
        try:
            self._begin(delta, in_background, watch)
        except BaseException as error:
            with self._lock:
                self._snapshots.end(saved=False)
                self._give_up(error)
            raise

    def _begin(self, delta: bool, in_background: bool, watch: between_steps.Watch) -> None:
        self._name, self._id = together.on_first_rank(_OP, self._take_folder)
        # An erase sees this save's folder, or else has written its record by now.
        ids = self._erasures = together.on_first_rank(
            _OP, lambda: erasures.ids_in(self._store.path)
        )
        lags = any(not table.erased.issuperset(ids) for table in self._tables)
        if ids and any(together.all_gather(_OP, lags)):
            watch = together.on_every_rank(_OP, lambda: self._erase(ids, watch))
        self._follows = self._parent() if delta else None
        together.on_every_rank(_OP, lambda: self._take_snapshots(in_background, watch))

    def _take_folder(self) -> list[Any]:
        alone = self._lock.enter_context(folder_lock.locked(self._store.path))
        self._name, self._older = self._store.begin(self._id, alone)
        return [self._name, self._id]

    def _take_snapshots(self, in_background: bool, watch: between_steps.Watch) -> None:
        self._snapshots = Snapshots(self._tables, self._id, self._rank)
        self._snapshots.take(self._stats, bool(self._follows), in_background)
        if self._rank == 0:
            pairs = zip(self._tables, self._stats, strict=True)
            self._described = [_describe(table, stats, self._names) for table, stats in pairs]
            steps = max((table.steps for table in self._described), default=0)
            self._step, optimizer = self._optimizer(steps)
            self._dense = dense.Snapshot(self._model, self._names, optimizer)
        watch.check()

    def write(self) -> None:
        """Does all the work on files. It makes no collective, so any thread may call it."""
        with self._lock:
            try:
                reports = self._write_on_all_ranks()
                if self._rank > 0:
                    return
                if None in reports:
                    raise CancelledError
                self._commit(reports)
            except BaseException as error:
                self._give_up(error)
                raise
            self._prune()

    def _write_on_all_ranks(self) -> list[Any]:
        """On rank 0, returns each rank's shards, or None for a rank that has failed."""
        shards = None
        try:
            shards = self._write_files()
        finally:
            if shards is None:
                self.stop.set()
                self._snapshots.end(saved=False)  # Training may be waiting for them.
            reports = together.report_to_first_rank(_OP, shards)
        return reports

    def _write_files(self) -> list[Any]:
        """Returns this rank's shard of each table, or None where it has none."""
        written = self._snapshots.write(self.folder, self.stop)
        if self._rank == 0:
            self._fields = self._dense.write(self.folder)
        return [
            msgspec.to_builtins(Shard(written[i], int(stats.keys), int(stats.pending_keys)))
            if i in written
            else None
            for i, stats in enumerate(self._stats)
        ]

    def _commit(self, shards: list[list[Any]]) -> None:
        saved = [
            msgspec.structs.replace(
                table, shards=msgspec.convert([s[i] for s in shards if s[i]], list[Shard])
            )
            for i, table in enumerate(self._described)
        ]
        if self._follows is None:
            self._plan(None)
        name, number = self._follows or (None, None)
        fields = self._fields | self._store.predecessors(self._older)
        fields |= {"erasures": self._erasures, "erased": self._erasures}
        fields |= {"lineage": self._lineage, "finite": self._finite}
        self._store.commit(
            self._name, Manifest(self._id, self._step, name, number, saved, **fields)
        )
        self._is_committed = True

    def close(self, has_succeeded: bool) -> None:
        """If only rank 0 knows of a commit, the ranks' bases differ, and the next save is full."""
        is_saved = has_succeeded or self._is_committed
        self._snapshots.end(is_saved)
        for number, table in enumerate(self._tables if is_saved else ()):
            table.baseline = Baseline(self._id, number, int(self._stats[number].version))

    def _give_up(self, error: BaseException) -> None:
        """Gives the space back now. Whatever is left, the next save clears away."""
        if not self._name or not isinstance(error, Exception):
            return
        if self._rank == 0:
            with contextlib.suppress(tf.errors.OpError):
                self._store.delete(self._name)
        if isinstance(error, tf.errors.ResourceExhaustedError | tf.errors.OutOfRangeError):
            message = f"{error.message}. Earlier checkpoints are whole. Make room, and save again."
            raise tf.errors.ResourceExhaustedError(None, None, message) from error

    def _erase(self, ids: list[int], watch: between_steps.Watch) -> between_steps.Watch:
        """Removes the keys of these erasures from the tables. Returns a watch that starts now."""
        watch.check()
        for number in (n for n in ids if any(n not in table.erased for table in self._tables)):
            erasure = erasures.read(self._store.path, number)
            for i, place in self._names.match_tables(self._tables, erasure.tables)[2].items():
                if place == erasure.number and number not in self._tables[i].erased:
                    self._tables[i].erase(erasure.sorted_keys())  # Every rank reads all the keys.
        for table in self._tables:
            table.erased = table.erased.union(ids)
        self._stats = [table.stats() for table in self._tables]
        return between_steps.Watch(self._model, "saved")

    def _optimizer(self, table_steps: int) -> tuple[int, list[Any]]:
        """The step to save, and the variables of the model's optimizer or of the one restored."""
        optimizer, leftovers = optimizer_of(self._model), self._leftovers
        spare = leftovers.optimizer if leftovers else []
        if spare and optimizer is not None:
            dense.build_optimizer(self._model)
        is_built = optimizer is not None and optimizer.built
        own = dense.optimizer_variables(self._model, self._tables) if is_built else []
        kinds = [dense.kind_of(saved for saved, _ in side) for side in (own, spare)]
        if leftovers and spare and (not own or kinds[0] == kinds[1]):
            return leftovers.step, spare
        return int(optimizer.iterations.numpy()) if is_built else table_steps, own

    def _parent(self) -> tuple[str, int] | None:
        """The name and id of the checkpoint that a delta can follow."""
        gathered = together.all_gather(_OP, [int(each.delta_base) for each in self._stats])
        bases = {base for rank in gathered for base in rank}
        if len(bases) != 1 or not (base := bases.pop()):
            return None
        found = together.on_first_rank(_OP, lambda: self._candidate(base))
        return (found[0], base) if found and parent.are_whole(_OP, found[1]) else None

    def _candidate(self, base: int) -> list[Any] | None:
        """The newest checkpoint's name and its files in doubt, if the tables are as it has them."""
        name = next((n for n, state in self._older.items() if state is not State.FOREIGN), None)
        if name is None or self._older[name] is State.UNFINISHED:
            return None
        try:
            chain = self._store.chain(name)
        except tf.errors.DataLossError as error:
            parent.warn_of(error)
            return None
        newest = chain[-1].manifest
        same = len(newest.tables) == len(self._tables) and all(
            saved.name == table.name
            and saved.path in (None, path)
            and table.baseline is not None
            and table.baseline.number == number
            and table.baseline.has_every_row
            for number, (saved, table, path) in enumerate(
                zip(newest.tables, self._tables, self._paths, strict=True)
            )
        )
        if not same or newest.id != base or len(chain) > MOST_DELTAS:
            return None
        self._plan(name)
        return [name, parent.files_in_doubt(chain, replaces_others=bool(self._surplus))]

    def _plan(self, follows: str | None) -> None:
        if self._keep is not None:
            finished = [name for name, state in self._older.items() if state is State.FINISHED]
            self._surplus = self._store.surplus(
                finished, self._keep - 1, follows, self._lineage, self._finite
            )

    def _prune(self) -> None:
        try:
            self._store.clear_unfinished(
                name for name, state in self._older.items() if state is State.UNFINISHED
            )
            for name in self._surplus:
                self._store.delete(name)
        except tf.errors.OpError as error:
            message = (
                f"{self.folder} is saved, but an older checkpoint could not be "
                f"deleted: {error.message}. The next save tries again."
            )
            raise type(error)(None, None, message) from error


def _describe(table: TableCore, stats: Any, names: Names) -> SavedTable:
    """Its shards are yet to be written."""
    rate = float(table_state.learning_rate(table.config))
    return SavedTable(
        **msgspec.structs.asdict(names.identity(table)),
        optimizer=table_state.rule_of(table),
        learning_rate=rate if math.isfinite(rate) else None,
        steps=int(stats.steps),
        shards=[],
    )
