"""A directory of checkpoints, each in a numbered folder.

A folder is born with an `unfinished` file, which turns into its manifest to commit it, and back to
start deleting it. So a crash at any moment leaves a checkpoint that is whole or plainly unfinished,
and data files with neither have been damaged.

Where there is no lock, three rules keep the newest checkpoint whole among several writers. A
number belongs to one writer. A delta follows only the folder just before its own. A writer deletes
only what is older than a checkpoint that it has committed, and that no other builds on.
"""

import contextlib
import dataclasses
import enum
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from mxrec import errors
from mxrec._checkpoint import arrays, blocks, files, folder_lock, manifest
from mxrec._checkpoint.manifest import Manifest, Run, Shard

DENSE = "dense.bin"

_FOLDER = re.compile(r"checkpoint-(\d{6,18})")
# With the manifest, these are all the files that a save writes, and all that are ever deleted.
_UNFINISHED = re.compile(r"unfinished(-\d+)?")
_DELETING = "unfinished"
_DATA = re.compile(r"dense\.bin|table-\d+-shard-\d+(-\d+)?\.bin")


def shard_name(table: int, rank: int, revision: str = "") -> str:
    """An erase writes a new revision of a shard beside the old one."""
    return f"table-{table}-shard-{rank}{revision and '-'}{revision}.bin"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    folder: str
    manifest: Manifest
    changed: list[int]  # when each of the manifest's files was last written to

    @classmethod
    def at(cls, folder: str) -> "Checkpoint":
        """Checks the manifest and the files' sizes."""
        described = manifest.read(folder)
        return cls(folder, described, [blocks.check_size(folder, f) for f in described.files()])

    def pieces(self, shard: Shard) -> Iterator[dict[str, Any]]:
        piece: dict[str, Any] = {}
        for piece in blocks.read(self.folder, shard.file):
            if not arrays.is_piece(piece):
                break
            yield piece
        if not arrays.is_piece(piece):
            raise files.damaged(f"{self.folder}/{shard.file.name}", "holds no table")


class State(enum.Enum):
    FINISHED = enum.auto()  # though it may have been damaged since
    UNFINISHED = enum.auto()
    FOREIGN = enum.auto()  # holds only what others put there


def locate(path: str) -> tuple["Directory", str | None]:
    """The directory at `path` or, if that is one checkpoint's folder, its directory and name."""
    store, found = Directory(path), files.entries(path)
    is_one = any(name == manifest.NAME or _DATA.fullmatch(name) for name in found)
    if not is_one or any(map(_FOLDER.fullmatch, found)):
        return store, None
    folder = store.path
    # A link such as `best` leads to where a delta's parents are.
    if (name := files.local(folder)) and not _FOLDER.fullmatch(os.path.basename(folder)):
        folder = os.path.realpath(name)
    parent, name = os.path.split(folder)
    return Directory(parent or "."), name


def _remove(folder: str, name: str) -> None:
    """An erase and a save that prunes may both remove a file."""
    try:
        files.remove(f"{folder}/{name}")
    except errors.NotFoundError:
        if name in files.entries(folder):
            raise


class Directory:
    def __init__(self, path: str) -> None:
        self.path = path.rstrip("/") or "/"

    def folder(self, name: str) -> str:
        return f"{self.path}/{name}"

    def names(self) -> list[str]:
        """Of every numbered folder, newest first."""
        matches = filter(None, map(_FOLDER.fullmatch, files.entries(self.path)))
        return [match[0] for match in sorted(matches, key=lambda match: -int(match[1]))]

    def state(self, name: str) -> State:
        found = files.entries(self.folder(name))
        # An erase may commit a manifest to a folder whose deletion has begun.
        is_going = _DELETING in found and DENSE not in found
        # What a link leads to is not this directory's to finish or to clear away.
        if (manifest.NAME in found and not is_going) or files.is_link(self.folder(name)):
            return State.FINISHED
        if not found:
            files.confirm_empty(self.folder(name), manifest.NAME)
        if not found or any(map(_UNFINISHED.fullmatch, found)):
            return State.UNFINISHED
        return State.FINISHED if any(map(_DATA.fullmatch, found)) else State.FOREIGN

    def states(self) -> dict[str, State]:
        """Newest first."""
        return {name: self.state(name) for name in self.names()}

    def finished(self) -> Iterator[str]:
        """Newest first."""
        return (name for name in self.names() if self.state(name) is State.FINISHED)

    def ancestry(self, newest: Checkpoint) -> Iterator[Checkpoint]:
        """A checkpoint and then all that it builds on, each opened only when it is asked for."""
        child, seen = newest, {newest.folder}
        yield child
        while child.manifest.parent is not None:
            parent = Checkpoint.at(self.folder(child.manifest.parent))
            ours, theirs = ([(t.name, t.dim) for t in x.manifest.tables] for x in (child, parent))
            is_other = parent.manifest.id != child.manifest.parent_id or ours != theirs
            if is_other or parent.folder in seen:
                raise files.damaged(parent.folder, f"is not the one that {child.folder} follows")
            seen.add(parent.folder)
            yield (child := parent)

    def chain(self, name: str) -> list[Checkpoint]:
        """A checkpoint after all that it builds on."""
        return list(self.ancestry(Checkpoint.at(self.folder(name))))[::-1]

    def begin(self, writer: int, alone: bool) -> tuple[str, dict[str, State]]:
        """Takes a new folder. Returns its name, and the states of all older ones.

        `alone` says that no other writer is at work, so that what is unfinished is a crash's.
        """
        names = self.names()
        if alone:
            self.clear_unfinished(names)
        newest = next(iter(names), "checkpoint-0")
        name = f"checkpoint-{int(newest.partition('-')[2]) + 1:06}"
        files.make_folder(self.folder(name))
        # Of two writers that each add a file and then look, at least one sees the other's.
        marker = self._mark(name, writer, "")
        if files.entries(self.folder(name)) == [os.path.basename(marker)]:
            states = self.states()
            if next(iter(states), None) == name:
                del states[name]
                return name, states
        files.remove(marker)
        raise folder_lock.taken(self.path)

    def _mark(self, name: str, writer: int, text: str) -> str:
        path = f"{self.folder(name)}/unfinished-{writer}"
        with files.writing(path) as file:
            file.write(text.encode())
        files.make_durable(self.folder(name))
        return path

    def commit(self, name: str, described: Manifest) -> None:
        folder = self.folder(name)
        # Other ranks wrote some of them, and a newer save may have cleared them away.
        for file in described.files():
            blocks.check_size(folder, file)
        marker = self._mark(name, described.id, manifest.FORMAT.encode(described))
        files.rename(marker, f"{folder}/{manifest.NAME}")
        for each in (folder, self.path):
            files.make_durable(each)

    def revise(self, name: str, described: Manifest) -> None:
        """Replaces the manifest of a checkpoint, which a trainer may be pruning meanwhile."""
        self.commit(name, described)
        found = files.entries(folder := self.folder(name))
        # An empty listing may be a failure, so only one that has the manifest proves anything.
        if manifest.NAME in found and not any(map(_DATA.fullmatch, found)):
            _remove(folder, manifest.NAME)
            files.remove_empty_folder(folder)
        self.remove_unlisted(name)

    def delete(self, name: str) -> None:
        """Only the files of a save go. The folder stays if it holds others."""
        folder = self.folder(name)
        if files.is_link(folder):
            files.remove(folder)
            return
        # An erase may add data files and a manifest after any look.
        while manifest.NAME in (found := files.entries(folder)) or any(map(_DATA.fullmatch, found)):
            data = sorted(filter(_DATA.fullmatch, found))
            if manifest.NAME in found and data:
                files.rename(f"{folder}/{manifest.NAME}", f"{folder}/{_DELETING}")
            for entry in data or [manifest.NAME]:
                _remove(folder, entry)
        for entry in sorted(filter(_UNFINISHED.fullmatch, found)):
            _remove(folder, entry)
        files.remove_empty_folder(folder)

    def remove_files(self, name: str, is_spare: Callable[[str], bool]) -> None:
        """Removes those of a checkpoint's own files that are spare. Other files always stay."""
        for entry in files.entries(folder := self.folder(name)):
            if (_DATA.fullmatch(entry) or _UNFINISHED.fullmatch(entry)) and is_spare(entry):
                _remove(folder, entry)

    def remove_unlisted(self, name: str) -> None:
        """Removes the data files that an erase has replaced, or left behind when it crashed."""
        if not files.is_link(folder := self.folder(name)):
            # This checks that the listed files are there before any other goes.
            listed = {file.name for file in Checkpoint.at(folder).manifest.files()}
            self.remove_files(name, lambda entry: entry not in listed and entry != _DELETING)
            files.make_durable(folder)

    def foreign_files(self) -> list[str]:
        """Returns what the directory and its checkpoints' folders hold that no save wrote."""
        found = [
            x
            for x in files.entries(self.path)
            if not (_FOLDER.fullmatch(x) or x.startswith(".mxrec-"))
        ]
        for name in self.names():
            for entry in files.entries(self.folder(name)):
                is_own = (
                    entry == manifest.NAME or _DATA.fullmatch(entry) or _UNFINISHED.fullmatch(entry)
                )
                found += [] if is_own else [f"{name}/{entry}"]
        return sorted(found)

    def predecessors(self, older: dict[str, State]) -> dict[str, Any]:
        """Returns the fields by which a reader of changes notices a pruned checkpoint."""
        for name in (name for name, state in older.items() if state is State.FINISHED):
            with contextlib.suppress(errors.DataLossError):
                newest = manifest.read(self.folder(name))
                highest = max(newest.step, newest.highest_step or 0)
                return {"previous_id": newest.id, "highest_step": highest}
        return {"previous_id": None, "highest_step": None}

    def clear_unfinished(self, names: Iterable[str]) -> None:
        for name in names:
            if self.state(name) is State.UNFINISHED:
                self.delete(name)

    def surplus(
        self,
        finished: Sequence[str],
        count: int,
        parent: str | None,
        own: Sequence[Run],
        finite: bool,
    ) -> list[str]:
        """Those that a new checkpoint of lineage `own`, perhaps a delta after `parent`, replaces.

        Of its own lineage, the newest `count` stay, and so does the last finite one unless the new
        one is `finite`. Both lists are newest first, so no deletion takes the parent of one that
        remains. One whose manifest cannot be read is left for its owner to look at, with the one
        that it may follow.
        """
        needed, surplus = {parent}, []
        for name, older in zip(finished, [*finished[1:], None], strict=False):
            try:
                saved = manifest.read(self.folder(name))
            except errors.DataLossError:
                needed.add(older)
                continue
            last = manifest.lineage_of(name, saved)[-1]
            is_own = any(run.id == last.id and run.saves >= last.saves for run in own)
            if not is_own or count > 0 or name in needed or (saved.finite and not finite):
                needed.add(saved.parent)
            else:
                surplus.append(name)
            count -= is_own
            finite |= is_own and saved.finite
        return surplus
