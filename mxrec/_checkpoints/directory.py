"""A directory of checkpoints, each in a numbered folder.

A folder is born with an `unfinished` file, which turns into its manifest to commit it, and back to
start deleting it. So a crash at any moment leaves a checkpoint that is whole or plainly unfinished,
and a folder with neither file has been damaged.
"""

import contextlib
import dataclasses
import re

import tensorflow as tf

from mxrec import _files
from mxrec._checkpoints import blocks, manifest
from mxrec._checkpoints.manifest import Manifest

_UNFINISHED = "unfinished"
_FOLDER = re.compile(r"checkpoint-(\d{6,18})")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    folder: str
    manifest: Manifest


def _entries(folder: str) -> list[str]:
    try:
        return [name.rstrip("/") for name in tf.io.gfile.listdir(folder)]
    except tf.errors.NotFoundError:
        return []


class Directory:
    def __init__(self, path: str) -> None:
        self.path = path.rstrip("/") or "/"

    def folder(self, name: str) -> str:
        return f"{self.path}/{name}"

    def names(self) -> list[str]:
        """Of every checkpoint's folder, newest first."""
        matches = filter(None, map(_FOLDER.fullmatch, _entries(self.path)))
        return [match[0] for match in sorted(matches, key=lambda match: -int(match[1]))]

    def is_unfinished(self, name: str) -> bool:
        entries = _entries(self.folder(name))
        return manifest.NAME not in entries and (_UNFINISHED in entries or not entries)

    def finished_names(self) -> list[str]:
        return [name for name in self.names() if not self.is_unfinished(name)]

    def chain(self, name: str) -> list[Checkpoint]:
        """A checkpoint after all that it builds on. Checks the manifests and the files' sizes."""
        chain = [Checkpoint(self.folder(name), manifest.read(self.folder(name)))]
        while (child := chain[-1].manifest).parent is not None:
            parent = Checkpoint(self.folder(child.parent), manifest.read(self.folder(child.parent)))
            tables = [[(t.name, t.dim) for t in each.tables] for each in (child, parent.manifest)]
            if parent.manifest.id != child.parent_id or tables[0] != tables[1] or parent in chain:
                raise _files.damaged(
                    parent.folder, f"is not the one that {chain[-1].folder} follows"
                )
            chain.append(parent)
        for checkpoint in chain:
            for file in checkpoint.manifest.files():
                blocks.check_size(checkpoint.folder, file)
        return chain[::-1]

    def begin(self) -> str:
        """Clears away what crashes have left, and returns the name of a new folder."""
        for name in filter(self.is_unfinished, self.names()):
            self.delete(name)
        newest = next(iter(self.names()), "checkpoint-0")
        name = f"checkpoint-{int(newest.partition('-')[2]) + 1:06}"
        tf.io.gfile.makedirs(self.folder(name))
        self._write_unfinished(name, "")
        return name

    def _write_unfinished(self, name: str, text: str) -> None:
        path = f"{self.folder(name)}/{_UNFINISHED}"
        with tf.io.gfile.GFile(path, "w") as file:
            file.write(text)
        for each in (path, self.folder(name)):
            _files.make_durable(each)

    def commit(self, name: str, described: Manifest) -> None:
        """On an object store the rename is a copy, which appears whole or not at all."""
        folder = self.folder(name)
        self._write_unfinished(name, manifest.encode(described))
        tf.io.gfile.rename(f"{folder}/{_UNFINISHED}", f"{folder}/{manifest.NAME}")
        for each in (folder, self.path):
            _files.make_durable(each)

    def delete(self, name: str) -> None:
        folder = self.folder(name)
        if manifest.NAME in _entries(folder):
            tf.io.gfile.rename(
                f"{folder}/{manifest.NAME}", f"{folder}/{_UNFINISHED}", overwrite=True
            )
        for entry in sorted(_entries(folder), key=lambda entry: entry == _UNFINISHED):
            tf.io.gfile.remove(f"{folder}/{entry}")
        with contextlib.suppress(tf.errors.NotFoundError):  # An object store has no folders.
            tf.io.gfile.rmtree(folder)

    def keep_newest(self, count: int) -> None:
        """Deletes all but the newest sound checkpoints and those that they build on.

        One that cannot be read is left for its owner to look at.
        """
        needed: set[str | None] = set()
        for name in self.finished_names():
            try:
                parent = manifest.read(self.folder(name)).parent
            except tf.errors.DataLossError:
                continue
            if count > 0 or name in needed:
                needed.add(parent)
            else:
                self.delete(name)
            count -= 1
