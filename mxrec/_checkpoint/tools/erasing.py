"""Takes keys out of every checkpoint in a directory, while a trainer may go on saving to it.

The erasure is recorded first. A save that starts later reads the record and drops the keys, and one
that is under way is waited for. Each checkpoint then gets new data files under new names, and a new
manifest, whose rename switches to them. Its old files go last.

The newest checkpoint goes first, and a delta also removes the keys that its parent still has. So at
every moment, a checkpoint has either all that it had of these keys or nothing.
"""

import contextlib
import dataclasses
import secrets
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec.structs import replace

from mxrec import errors
from mxrec._base import progress
from mxrec._checkpoint import arrays, blocks, erasures, files, folder_lock, manifest
from mxrec._checkpoint.directory import Checkpoint, Directory, State, shard_name
from mxrec._checkpoint.erasures import Erasure
from mxrec._checkpoint.manifest import Shard
from mxrec._checkpoint.tools import hashes, rows
from mxrec._checkpoint.tools.keys import Keys

WAIT_FOR_SAVE_SECONDS = 3600.0
# Without a lock, a save that is under way looks like one that has crashed.
WAIT_WITHOUT_LOCK_SECONDS = 120.0
_LOCK, _CURRENT_RUN, _DRAFT = ".mxrec-erase-lock", ".mxrec-erasing", ".mxrec-erasure"
_NO_ROW, _ROW, _PENDING = range(3)
_OUTSIDE = (
    "exports, dumps, Keras's and TensorFlow's files, TensorBoard's logs, a running job's files on "
    "SSD, backups and old versions of objects"
)


@dataclasses.dataclass(frozen=True)
class Erased:
    """What `erase` did or, in a dry run, would do.

    Attributes:
        found: How many of the keys some checkpoint had.
        missing: The keys that none had. A trainer that has them drops them all the same.
        checkpoints: For each checkpoint that had any of the keys, how many.
        unreached: The copies that may still have the keys, in words.
        is_complete: False if a checkpoint among those is known to have some of the keys.
    """

    found: int
    missing: list[Any]
    checkpoints: dict[str, int]
    unreached: list[str]
    is_complete: bool


@dataclasses.dataclass(frozen=True)
class _Finding:
    """What one table of one checkpoint has of an erasure's keys."""

    status: np.ndarray  # for each key, whether it has a row or a pending count, or neither
    inherited: np.ndarray  # whether it has either in the checkpoint's parent
    stored: np.ndarray  # whether anything of it is in this checkpoint's own files
    shards: set[int]  # the shards that have those


class _Survey:
    """Looks for an erasure's keys in the checkpoints that it has not reached yet."""

    def __init__(self, store: Directory, erasure: Erasure) -> None:
        self.keys = erasure.sorted_keys()
        self.checkpoints: dict[str, Checkpoint] = {}  # oldest first
        self.findings: dict[str, dict[int, _Finding]] = {}  # by checkpoint and table
        self.faults: list[str] = []
        for name in reversed(list(store.finished())):
            with _unless_pruned(store, name, self.faults):
                checkpoint = Checkpoint.at(store.folder(name))
                if erasure.id not in checkpoint.manifest.erased:
                    places = erasure.places_in(checkpoint.manifest.tables)
                    self.findings[name] = {n: self.look(checkpoint, n) for n in places}
                    self.checkpoints[name] = checkpoint

    def look(self, checkpoint: Checkpoint, number: int) -> _Finding:
        parent = self.findings.get(checkpoint.manifest.parent or "", {}).get(number)
        status = parent.status.copy() if parent else np.zeros(len(self.keys), np.int8)
        finding = _Finding(status, status != _NO_ROW, np.zeros(len(self.keys), bool), set())
        names = "keys", "pending", "removed", "held_keys", "string_keys"
        for rank, shard in enumerate(checkpoint.manifest.tables[number].shards):
            for piece in blocks.scan(checkpoint.folder, shard.file, names):
                piece["pending"] = piece["pending"][:, 0]
                places = {
                    name: np.searchsorted(self.keys, keys[arrays.is_among(keys, self.keys)])
                    for name, keys in piece.items()
                }
                status[places.pop("removed")] = _NO_ROW
                status[places["pending"]], status[places["keys"]] = _PENDING, _ROW
                if len(stored := np.concatenate(list(places.values()))):
                    finding.stored[stored] = True
                    finding.shards.add(rank)
        return finding

    def found_in(self, name: str) -> np.ndarray:
        each = [x.stored | (x.status != _NO_ROW) for x in self.findings[name].values()]
        return np.any([np.zeros(len(self.keys), bool), *each], 0)


@contextlib.contextmanager
def _unless_pruned(store: Directory, name: str, faults: list[str]) -> Iterator[None]:
    """A damaged checkpoint must not stop the others, and a trainer may prune one at any time."""
    try:
        yield
    except (errors.DataLossError, errors.NotFoundError) as error:
        if name in store.names() and store.state(name) is State.FINISHED:
            faults.append(error.message)


def erase(store: Directory, table: str, keys: Keys, dry_run: bool) -> Erased:
    wanted = _describe(store, table, keys.candidates)
    survey = _Survey(store, wanted)
    found = np.zeros(len(survey.keys), bool)
    counts: dict[str, int] = {}
    for name in survey.checkpoints:
        found |= (own := survey.found_in(name))
        counts |= {name: int(own.sum())} if own.any() else {}
    meant, missing = keys.settle(survey.keys[found])
    left = _left_in_directory(survey, wanted) + survey.faults * dry_run
    unreached = left + _other_copies(store, survey)
    if not dry_run:
        with folder_lock.locked(store.path, _LOCK, wait=0), progress.shown("Erasing", "bytes"):
            _Run(store).erase(replace(wanted, keys=meant.tolist()))
    return Erased(len(keys) - len(missing), missing, counts, unreached, not left)


def _describe(store: Directory, table: str, keys: np.ndarray) -> Erasure:
    """The table is the one that has this name in the newest checkpoint that has such a table."""
    known: dict[str, None] = {}
    for name in store.finished():
        with contextlib.suppress(errors.DataLossError):
            saved = manifest.read(store.folder(name))
            if table in (names := rows.table_names(saved)):
                tables = [each.identity() for each in saved.tables]
                return Erasure(manifest.new_id(), tables, names.index(table), keys.tolist())
            known |= dict.fromkeys(names)
    if not known:
        raise errors.NotFoundError(None, None, f"{store.path} holds no checkpoint with a table.")
    raise ValueError(f"The directory has no table {table!r}. It has {list(known)}.")


def _left_in_directory(survey: _Survey, erasure: Erasure) -> list[str]:
    found = []
    for name, checkpoint in survey.checkpoints.items():
        saved = checkpoint.manifest
        if files.is_link(checkpoint.folder) and survey.found_in(name).any():
            found.append(f"{name}, which is a link: erase where it leads")
        elif not survey.findings[name]:
            # A table that the newer model lacks may be this one under an earlier name.
            known = erasures.pairs_of(saved.tables, erasure.tables)
            for number, table in enumerate(rows.table_names(saved)):
                if number not in known and survey.look(checkpoint, number).stored.any():
                    found.append(
                        f"table {table!r} of {name}, which has some of the keys, and another name "
                        "or other inputs than any newer table: erase there too if it is the same"
                    )
    return found


def _other_copies(store: Directory, survey: _Survey) -> list[str]:
    found = []
    if any(checkpoint.manifest.vocabularies for checkpoint in survey.checkpoints.values()):
        found.append("the vocabularies of the model's lookup layers, which checkpoints hold too")
    if others := [name for name in store.foreign_files() if not erasures.is_record(name)]:
        found.append(f"files in the directory that are not mxrec's checkpoints: {others[:10]}")
    return [*found, f"copies elsewhere: {_OUTSIDE}"]


class _Run:
    """One run of the tool. It also finishes the erasures of earlier runs that were cut short."""

    def __init__(self, store: Directory) -> None:
        self._store, self._id = store, str(manifest.new_id())
        self._faults: list[str] = []
        self._stuck: list[str] = []  # the saves that did not finish
        # Where there are no locks, the last run to start goes on, and any other stops.
        with files.writing(f"{store.path}/{_CURRENT_RUN}") as file:
            file.write(self._id.encode())

    def _require_turn(self) -> None:
        path = f"{self._store.path}/{_CURRENT_RUN}"
        with contextlib.suppress(errors.DataLossError), files.reading(path) as file:
            if file.read(64) == self._id.encode():
                return
        message = f"Another erase has started in {self._store.path}. Run this one again after it."
        raise errors.AbortedError(None, None, message)

    def erase(self, erasure: Erasure) -> None:
        store = self._store
        erasures.write(store.path, erasure, _DRAFT)
        names = store.names()
        self._wait_for_saves(names)
        for each in erasures.read_all(store.path, self._finished_erasures()):
            survey = _Survey(store, each)
            self._faults += survey.faults
            own = [x for x in survey.checkpoints.items() if not files.is_link(x[1].folder)]
            for name, checkpoint in own:
                for number, finding in survey.findings[name].items():
                    shards = checkpoint.manifest.tables[number].shards
                    progress.expect(sum(shards[n].file.bytes for n in finding.shards), "bytes")
            for name, checkpoint in reversed(own):
                with _unless_pruned(store, name, self._faults):
                    self._rewrite(name, checkpoint, each.id, survey)
        self._wait_for_saves(names)  # A trainer may be pruning one of them.
        self._require_turn()
        for name in list(store.finished()):
            with _unless_pruned(store, name, self._faults):
                store.remove_unlisted(name)
        # A file system that has begun to answer "not found" would have shown nothing to erase.
        if erasure.id not in erasures.ids_in(store.path):
            raise files.inconsistent(store.path)
        files.remove(f"{store.path}/{_CURRENT_RUN}")
        if self._faults:
            message = (
                f"{' '.join(dict.fromkeys(self._faults))} So the keys may still be there, though "
                "they are gone from every other checkpoint. Repair or delete that one, and erase "
                "again."
            )
            raise errors.DataLossError(None, None, message)
        if self._stuck:
            message = (
                f"The keys may still be in {self._stuck} of {store.path}, whose save is under way "
                "or was cut off. Erase again after the trainer's next save or, if no trainer runs, "
                "after you have deleted that folder."
            )
            raise errors.AbortedError(None, None, message)

    def _finished_erasures(self) -> set[int]:
        finished = set(erasures.ids_in(self._store.path))
        for name in self._store.finished():
            with _unless_pruned(self._store, name, self._faults):
                if not files.is_link(folder := self._store.folder(name)):
                    finished &= set(manifest.read(folder).erased)
        return finished

    def _wait_for_saves(self, names: list[str]) -> None:
        """A save that has begun may not have seen the record. What a crash left is cleared away."""
        store, deadline = self._store, time.monotonic() + WAIT_WITHOUT_LOCK_SECONDS

        def unfinished() -> list[str]:
            states = store.states()
            return [n for n in names if states.get(n) is State.UNFINISHED and n not in self._stuck]

        # A trainer may start its next save as soon as one ends, so that the lock is never free.
        end = time.monotonic() + WAIT_FOR_SAVE_SECONDS
        while unfinished():
            try:
                wait = min(1.0, WAIT_FOR_SAVE_SECONDS)
                with folder_lock.locked(store.path, wait=wait) as is_alone:
                    if not is_alone:
                        break
                    store.clear_unfinished(unfinished())
                    return
            except errors.AbortedError:
                if time.monotonic() >= end:
                    raise
        while self._has_files(left := unfinished()) and time.monotonic() < deadline:
            time.sleep(1)
        self._stuck += self._has_files(left)

    def _has_files(self, names: list[str]) -> list[str]:
        return [name for name in names if files.entries(self._store.folder(name))]

    def _rewrite(self, name: str, checkpoint: Checkpoint, erasure: int, survey: _Survey) -> None:
        saved, tables = checkpoint.manifest, list(checkpoint.manifest.tables)
        try:
            for number, finding in survey.findings[name].items():
                shards = [
                    self._rewrite_shard(checkpoint, number, rank, survey.keys, finding)
                    for rank in range(len(tables[number].shards))
                ]
                tables[number] = replace(tables[number], shards=shards)
            self._require_turn()
            self._store.revise(name, replace(saved, tables=tables, erased=[*saved.erased, erasure]))
        except BaseException:
            with contextlib.suppress(errors.OpError):
                self._store.remove_files(
                    name, lambda file: self._id in file and not _is_listed(checkpoint, file)
                )
            raise

    def _rewrite_shard(
        self, checkpoint: Checkpoint, number: int, rank: int, keys: np.ndarray, finding: _Finding
    ) -> Shard:
        shards = checkpoint.manifest.tables[number].shards
        shard, is_own = shards[rank], hashes.owners(keys, len(shards)) == rank
        removed = keys[is_own & finding.inherited]

        def pieces() -> Iterator[arrays.Piece]:
            for place, piece in enumerate(checkpoint.pieces(shard)):
                piece = arrays.without_keys(piece, keys)
                others = piece["removed"][~arrays.is_among(piece["removed"], removed)]
                yield piece | {"removed": np.concatenate([others, removed[: 0 if place else None]])}

        file = shard.file
        if rank in finding.shards or len(removed):
            # A run may rewrite a file once for each erasure.
            name = shard_name(number, rank, f"{self._id}{secrets.randbelow(10**6):06}")
            file = blocks.write(checkpoint.folder, name, blocks.read_ahead(pieces()))
        lost = [int((finding.status[is_own] == kind).sum()) for kind in (_ROW, _PENDING)]
        return Shard(file, shard.keys - lost[0], shard.pending_keys - lost[1])


def _is_listed(checkpoint: Checkpoint, name: str) -> bool:
    """Asks the manifest as it is now, since a commit that failed may still have happened."""
    if manifest.NAME not in files.entries(checkpoint.folder):
        return False
    return any(file.name == name for file in manifest.read(checkpoint.folder).files())
