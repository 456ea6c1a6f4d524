"""Puts a SavedModel in the place of an earlier one, and leaves the folder's other files alone.

A SavedModel is several files with fixed names, and no file system replaces several at once. So the
new files are written to a staging folder inside the target, and then published in one of two ways.

Where the file system has links, each name becomes a link that leads through `current` to its old
file. One rename points `current` to the new files, which then replace the links. At every moment
the folder loads, as either the old model or the new.

Without links, the old files move into the staging folder and the new ones out of it. The old
`saved_model.pb` leaves first and the new one arrives last, so that a mixture never loads.

A numbered version is a new folder, which is staged beside the others and published by one rename.
Where no folder can be renamed, its files move one by one with the graph last. A note in the stage
then names the version, so that what a crash leaves of it can be removed.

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
LIVE_ROWS = "assets.extra/mxrec-rows.bin"

_FOLDERS = "new", "old", "variables", "assets", "assets.extra"
_ADDING = "adding-"
_GRAPH = "saved_model.pb"
_NO_LINKS = errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP
# gcsfuse answers "too many open files" when it is asked to rename a folder.
_NO_FOLDER_RENAMES = *_NO_LINKS, errno.EMFILE, errno.EXDEV


def published(folder: str, version: int | None) -> contextlib.AbstractContextManager[str]:
    """Yields a local folder to write a SavedModel to, and publishes it when the block ends."""
    folder = folder.rstrip("/") or "/"
    return (
        _replacing(folder) if version is None else _adding(folder.removeprefix("file://"), version)
    )


def check_is_new(folder: str, version: int) -> None:
    # TensorFlow Serving reads 007 as 7.
    for name in (x for x in files.entries(folder) if x.isdecimal() and int(x) == version):
        found = files.entries(f"{folder}/{name}")
        # Release 0.2 staged a remote version inside its own folder.
        is_cut_off = STAGE in found or _ADDING + name in files.entries(f"{folder}/{STAGE}")
        if _GRAPH in found or (found and not is_cut_off):
            message = (
                f"{folder}/{name} exists, and a server never loads a version again. Export with a "
                "higher `version`, or delete that folder."
            )
            raise tf.errors.AlreadyExistsError(None, None, message)


def newest_in(folder: str) -> str:
    """Returns the export that is in the folder, or else its highest whole version."""
    found = files.entries(folder)
    versions = sorted(filter(str.isdecimal, found), key=int, reverse=True)
    for each in (folder, *(f"{folder}/{name}" for name in versions)):
        if _GRAPH in files.entries(each):
            return each
    raise ValueError(f"{folder} holds no export. Write one with mxrec.export_model.")


@contextlib.contextmanager
def local_copy(folder: str) -> Iterator[str]:
    """Yields a local folder with the export's files."""
    if name := files.local(folder):
        yield name
        return
    with tempfile.TemporaryDirectory() as local:
        _copy(folder, local, [x for x in _files_in(folder) if not x.startswith(STAGE)])
        yield local


@contextlib.contextmanager
def _staged(new: str) -> Iterator[str]:
    """Yields a local folder, whose files are safely in `new` when the block ends."""
    if files.local(new):
        yield new
        _make_durable(new, _files_in(new))
        return
    # TensorFlow renames and rereads files as it writes, which object stores do badly.
    with tempfile.TemporaryDirectory() as local:
        yield local
        _copy(local, new, _files_in(local))


@contextlib.contextmanager
def _adding(folder: str, version: int) -> Iterator[str]:
    with _unmade_if_empty(folder), folder_lock.locked(folder), files.reported(folder):
        new, target = f"{folder}/{STAGE}/new", f"{folder}/{version}"
        _settle(folder)
        try:
            with _staged(new) as local:
                yield local
                names = _files_in(local)
            check_is_new(folder, version)
            if not _rename_folder(new, target):
                with files.writing(f"{folder}/{STAGE}/{_ADDING}{version}"):
                    _remove_tree(f"{target}/{STAGE}")
                files.make_durable(f"{folder}/{STAGE}")
                _move(new, target, names)
                _make_durable(target, names)
            files.make_durable(folder)
        except BaseException:
            # If this cleanup fails too, the next export removes what is left.
            with contextlib.suppress(OSError, tf.errors.OpError):
                _settle(folder)
            raise
        _settle(folder)


def _rename_folder(path: str, target: str) -> bool:
    """Returns False if the file system cannot do it."""
    if not files.local(path):
        return False
    try:
        os.rename(path, target)
    except OSError as error:
        if error.errno in _NO_FOLDER_RENAMES:
            return False
        raise
    return True


@contextlib.contextmanager
def _replacing(folder: str) -> Iterator[str]:
    is_local = files.local(folder) is not None
    with _unmade_if_empty(folder), folder_lock.locked(folder), files.reported(folder):
        if is_local:
            folder = os.path.realpath(folder.removeprefix("file://"), strict=True)
        new = f"{folder}/{STAGE}/new"
        _settle(folder)
        try:
            with _staged(new) as local:
                yield local
                names = _files_in(local)
            for parent in set(map(posixpath.dirname, names)):
                files.make_folder(f"{folder}/{parent}".rstrip("/"))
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
        # An earlier live export's rows would be the one copy that nothing replaces.
        if LIVE_ROWS not in names and posixpath.dirname(LIVE_ROWS) in files.entries(folder):
            for name in _present(folder, [LIVE_ROWS]):
                files.remove(f"{folder}/{name}")


def _copy(source: str, target: str, names: list[str]) -> None:
    for name in names:
        files.make_folder(posixpath.dirname(f"{target}/{name}"))
        with files.reading(f"{source}/{name}") as old, files.writing(f"{target}/{name}") as new:
            shutil.copyfileobj(old, new, 8 << 20)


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

    for version in (name.removeprefix(_ADDING) for name in staged if name.startswith(_ADDING)):
        # An empty listing may be a failure, and shows nothing.
        if (found := files.entries(f"{folder}/{version}")) and _GRAPH not in found:
            _remove_tree(f"{folder}/{version}")
        files.remove_empty_folder(f"{folder}/{version}")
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
