"""Puts a SavedModel in the place of an earlier one, and leaves the folder's other files alone.

A SavedModel is several files with fixed names, and no file system replaces several at once. So the
new files are written to a staging folder inside the target, and then published in one of two ways.

Where the file system has links, each name becomes a link that leads through `current` to its old
file. One rename points `current` to the new files, which then replace the links. At every moment
the folder loads, as either the old model or the new.

Without links, the old files move into the staging folder and the new ones out of it. The old
`saved_model.pb` leaves first and the new one arrives last, so that a mixture never loads.

A numbered version is a new folder, so on a local disk one rename publishes all of it.

`_settle` finishes or undoes any of these, after success, failure or an earlier crash.
"""

import contextlib
import errno
import functools
import os
import posixpath
import shutil
import tempfile
from collections.abc import Iterable, Iterator

import tensorflow as tf

from mxrec._checkpoint import files, folder_lock

STAGE = ".mxrec-export"

_FOLDERS = "new", "old", "variables", "assets"
_GRAPH = "saved_model.pb"
_NO_LINKS = errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP


def published(folder: str, version: int | None) -> contextlib.AbstractContextManager[str]:
    """Yields a local folder to write a SavedModel to, and publishes it when the block ends."""
    if version is None:
        return _replacing(folder)
    if files.local(folder) is None:
        return _replacing(f"{folder.rstrip('/')}/{version}")
    return _adding(folder.removeprefix("file://"), version)


def check_is_new(folder: str, version: int) -> None:
    for name in files.entries(folder):
        # TensorFlow Serving reads 007 as 7.
        if name.isdecimal() and int(name) == version and files.entries(f"{folder}/{name}"):
            message = (
                f"{folder}/{name} exists, and a server never loads a version again. Export with a "
                "higher `version`, or delete that folder."
            )
            raise tf.errors.AlreadyExistsError(None, None, message)


@contextlib.contextmanager
def _adding(folder: str, version: int) -> Iterator[str]:
    with _unmade_if_empty(folder), folder_lock.locked(folder), files.reported(folder):
        new = f"{folder}/{STAGE}/new"
        _settle(folder)
        try:
            yield new
            _make_durable(new, _files_in(new))
            check_is_new(folder, version)
            os.rename(new, f"{folder}/{version}")
            files.make_durable(folder)
        except BaseException:
            # If this cleanup fails too, the next export removes what is left.
            with contextlib.suppress(OSError, tf.errors.OpError):
                _settle(folder)
            raise
        _settle(folder)


@contextlib.contextmanager
def _replacing(folder: str) -> Iterator[str]:
    folder, is_local = folder.rstrip("/") or "/", files.local(folder) is not None
    with _unmade_if_empty(folder), folder_lock.locked(folder), files.reported(folder):
        if is_local:
            folder = os.path.realpath(folder.removeprefix("file://"), strict=True)
        new = f"{folder}/{STAGE}/new"
        _settle(folder)
        try:
            # TensorFlow renames and rereads files as it writes, which object stores do badly.
            with (
                contextlib.nullcontext(new) if is_local else tempfile.TemporaryDirectory() as local
            ):
                yield local
                names = _files_in(local)
                for name in names:
                    if not is_local:
                        files.make_folder(posixpath.dirname(f"{new}/{name}"))
                        _upload(f"{local}/{name}", f"{new}/{name}")
                    files.make_folder(posixpath.dirname(f"{folder}/{name}"))
            _make_durable(new, names)
            if not (is_local and _switch_links(folder, names)):
                _move(folder, f"{folder}/{STAGE}/old", _present(folder, names[::-1]))
                _move(new, folder, names)
        except BaseException as error:
            try:
                _settle(folder)
            except (OSError, tf.errors.OpError):
                error.add_note(
                    f"Keep {folder}/{STAGE}, which may hold files of the last complete export. "
                    "The next export to this folder clears it away."
                )
            raise
        _settle(folder)


def _upload(path: str, target: str) -> None:
    with files.reading(path) as source, files.writing(target) as file:
        shutil.copyfileobj(source, file, 8 << 20)


@contextlib.contextmanager
def _unmade_if_empty(folder: str) -> Iterator[None]:
    """Removes a new, empty folder if the export fails. A server would take it for a version."""
    is_new = not files.local(folder) or files.status(folder) is None
    try:
        yield
    except BaseException:
        if is_new:
            files.remove_empty_folder(folder)
        raise


def _is_folder(path: str) -> bool:
    """Returns whether a path from a listing is a folder.

    An object store may list an empty folder although it has no object for it.
    """
    if files.local(path):
        return not files.is_link(path) and files.required(path).is_folder
    if posixpath.basename(path) in _FOLDERS:  # tensorflow-io cannot tell such a one from a failure.
        return True
    return (found := files.status(path)) is None or found.is_folder


def _files_in(folder: str) -> list[str]:
    """Returns the files at any depth, with `saved_model.pb` last. A link counts as a file."""
    names = []
    for name in files.entries(folder):
        path = f"{folder}/{name}"
        if _is_folder(path):
            names += [f"{name}/{inner}" for inner in _files_in(path)]
        else:
            names.append(name)
    return sorted(names, key=lambda name: (name == _GRAPH, name))


def _present(folder: str, names: Iterable[str]) -> list[str]:
    """Returns the names that exist. It lists folders, since `stat` can wrongly say no."""
    entries = functools.cache(files.entries)
    paths = {name: posixpath.split(f"{folder}/{name}") for name in names}
    return [name for name, (parent, entry) in paths.items() if entry in entries(parent)]


def _make_durable(folder: str, names: list[str]) -> None:
    for name in {*names, *map(posixpath.dirname, names)}:
        files.make_durable(f"{folder}/{name}")


def _move(source: str, target: str, names: list[str]) -> None:
    for name in names:
        files.make_folder(posixpath.dirname(f"{target}/{name}"))
        files.rename(f"{source}/{name}", f"{target}/{name}")


def _through_current(name: str) -> str:
    return "../" * name.count("/") + f"{STAGE}/current/{name}"


def _switch_links(folder: str, names: list[str]) -> bool:
    """Switches the folder to the new files through links, and returns whether it did.

    It leaves the folder unchanged if this is the first export, or if links cannot be used.
    """
    stage, parents = f"{folder}/{STAGE}", set(map(posixpath.dirname, names))
    present = _present(folder, names)
    paths = [f"{folder}/{name}" for name in {*present, *parents} - {""}]
    if _GRAPH not in present or any(map(files.is_link, paths)):
        return False
    try:
        for name in present:
            files.make_folder(posixpath.dirname(f"{stage}/kept/{name}"))
            os.link(f"{folder}/{name}", f"{stage}/kept/{name}")
        os.symlink("kept", f"{stage}/current")
    except OSError as error:
        if error.errno in _NO_LINKS:
            return False
        raise
    _make_durable(stage, [f"kept/{name}" for name in present] + ["current"])

    def point(path: str, target: str) -> None:
        os.symlink(target, f"{stage}/link")
        os.replace(f"{stage}/link", path)

    for name in names:
        point(f"{folder}/{name}", _through_current(name))
    for parent in parents:
        files.make_durable(f"{folder}/{parent}")
    point(f"{stage}/current", "new")
    files.make_durable(stage)
    return True


def _settle(folder: str) -> None:
    """Leaves the folder with one whole export in plain files, or none, and removes the stage."""
    stage = f"{folder}/{STAGE}"
    if STAGE not in (entries := files.entries(folder)):
        return
    staged = _files_in(stage)

    def under(part: str) -> list[str]:
        names = [name.partition("/")[2] for name in staged if name.startswith(f"{part}/")]
        return sorted(names, key=lambda name: name == _GRAPH)

    if "current" in staged:
        chosen = os.readlink(f"{stage}/current")
        for name in _present(folder, under("new")):
            path = f"{folder}/{name}"
            if files.is_link(path) and os.readlink(path) == _through_current(name):
                if name in under(chosen):
                    os.replace(f"{stage}/{chosen}/{name}", path)
                else:
                    os.unlink(path)
    elif _GRAPH in under("old") and _GRAPH not in entries:
        _move(f"{stage}/old", folder, under("old"))
    # The renames must reach the disk before the staging folder's names for these files are removed.
    for parent in {"", *map(posixpath.dirname, under("new"))}:
        if files.local(folder) and files.status(f"{folder}/{parent}"):
            files.make_durable(f"{folder}/{parent}")
    _remove_tree(stage)


def _remove_tree(folder: str) -> None:
    for name in files.entries(folder):
        path = f"{folder}/{name}"
        if _is_folder(path):
            _remove_tree(path)
        else:
            files.remove(path)
    files.remove_empty_folder(folder)
