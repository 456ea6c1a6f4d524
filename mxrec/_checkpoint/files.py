"""Paths on any of TensorFlow's file systems.

TensorFlow reports a folder that it failed to read as absent, or as shorter than it is. So local
paths go to the operating system, and here "absent" is only ever the file system's own answer. Any
other failure raises a `tf.errors.OpError`.
"""

import contextlib
import dataclasses
import errno
import importlib
import os
import re
import stat
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

_ERRORS = {
    code: kind
    for kind, codes in {
        tf.errors.NotFoundError: [errno.ENOENT],
        tf.errors.AlreadyExistsError: [errno.EEXIST],
        tf.errors.PermissionDeniedError: [errno.EACCES, errno.EPERM, errno.EROFS],
        tf.errors.FailedPreconditionError: [errno.ENOTDIR, errno.EISDIR],
        tf.errors.ResourceExhaustedError: [errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMFILE],
    }.items()
    for code in codes
}
_TENSORFLOW_IO_SCHEMES = ("az", "har", "hdfs", "http", "https", "s3", "viewfs")


def path_of(path: str | os.PathLike[str]) -> str:
    """The path as text, once TensorFlow has the file system for it."""
    text = os.path.expanduser(path)
    if not text or "\0" in text:
        raise ValueError(f"A path must name a folder. Received: {text!r}")
    match = re.match(r"([A-Za-z][A-Za-z0-9+.-]*)://", text)
    if match is None or match[1] in tf.io.gfile.get_registered_schemes():
        return text
    problem = f"TensorFlow {tf.__version__} has no file system for '{text}'."
    if match[1] not in _TENSORFLOW_IO_SCHEMES:
        schemes = ", ".join(f"{name}://" for name in tf.io.gfile.get_registered_schemes() if name)
        raise ValueError(f"{problem} Use a local folder, or one of: {schemes}")
    way_out = (
        f"{match[0]} comes from tensorflow-io 0.37, which loads on TensorFlow 2.16 only. Install "
        "mxrec's extra `io` under TensorFlow 2.16, or use a local folder and copy it."
    )
    if not tf.__version__.startswith("2.16."):
        raise ValueError(f"{problem} {way_out}")
    try:
        importlib.import_module("tensorflow_io")
    except ImportError as error:
        raise ValueError(f"{problem} {way_out}") from error
    return text


def local(path: str) -> str | None:
    """The operating system's name for a path, if it has one."""
    path = path.removeprefix("file://")
    return None if "://" in path else path


@contextlib.contextmanager
def reported(path: str) -> Iterator[None]:
    """Gives the operating system's errors the types that those of other file systems have."""
    try:
        yield
    except OSError as error:
        kind = _ERRORS.get(error.errno or 0, tf.errors.UnknownError)
        raise kind(None, None, f"{error.filename or path}: {error.strerror}") from error


def damaged(path: str, problem: str) -> tf.errors.DataLossError:
    return tf.errors.DataLossError(None, None, f"{path} {problem}.")


@dataclasses.dataclass(frozen=True)
class Status:
    bytes: int
    changed: int  # in nanoseconds, by the file system's clock
    is_folder: bool


def status(path: str) -> Status | None:
    """None if there is nothing at `path`."""
    with (
        reported(path),
        contextlib.suppress(FileNotFoundError, NotADirectoryError, tf.errors.NotFoundError),
    ):
        if name := local(path):
            found = os.stat(name)
            return Status(found.st_size, found.st_ctime_ns, stat.S_ISDIR(found.st_mode))
        remote = tf.io.gfile.stat(path)
        return Status(remote.length, remote.mtime_nsec, remote.is_directory)
    if path.startswith(tuple(f"{scheme}://" for scheme in _TENSORFLOW_IO_SCHEMES)):
        _confirm_absent(path.rstrip("/"))
    return None


def _confirm_absent(path: str) -> None:
    """tensorflow-io reports nearly every failure as "not found". So a folder above must answer."""
    folder, _, name = path.rpartition("/")
    if folder.endswith("/"):
        message = f"{path} does not answer. It does not exist, refuses this client, or is down."
        raise tf.errors.UnavailableError(None, None, message)
    if name in entries(folder):
        raise _unsteady(path)


def confirm_empty(folder: str, name: str) -> None:
    """For a folder that gave no entries, as HDFS's do when a listing fails. It may hold `name`."""
    if local(folder) is None and status(f"{folder}/{name}") is not None:
        raise _unsteady(folder)


def required(path: str) -> Status:
    """Raises DataLossError if the file is missing."""
    if (found := status(path)) is None:
        raise damaged(path, "is missing")
    return found


def is_link(path: str) -> bool:
    """For a path that was listed. To say no on a guess could delete what a link leads to."""
    with reported(path):
        try:
            return (name := local(path)) is not None and stat.S_ISLNK(os.lstat(name).st_mode)
        except FileNotFoundError:
            raise _unsteady(path) from None


def _unsteady(path: str) -> tf.errors.UnavailableError:
    message = f"{path} is there by one answer of its file system, and not by another. Try again."
    return tf.errors.UnavailableError(None, None, message)


def entries(folder: str) -> list[str]:
    """The names in a folder. Where there is no folder, there are none."""
    with (
        reported(folder),
        contextlib.suppress(FileNotFoundError, NotADirectoryError, tf.errors.NotFoundError),
    ):
        if name := local(folder):
            return os.listdir(name)
        return [entry.rstrip("/") for entry in tf.io.gfile.listdir(folder)]
    if (found := status(folder)) and found.is_folder:
        raise _unsteady(folder)
    return []


@contextlib.contextmanager
def reading(path: str) -> Iterator[Any]:
    name = local(path)
    try:
        with reported(path), open(name, "rb") if name else tf.io.gfile.GFile(path, "rb") as file:
            yield file
    except tf.errors.NotFoundError:
        raise damaged(path, "is missing") from None


@contextlib.contextmanager
def writing(path: str) -> Iterator[Any]:
    """The file is on its disk when the block ends."""
    if name := local(path):
        with reported(path), open(name, "wb") as file:
            yield file
            file.flush()
            _sync(file.fileno())
    else:
        with tf.io.gfile.GFile(path, "wb") as remote:
            remote.write(b"")  # creates it
            yield remote


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network mounts have no such call, above all for a folder.
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
            raise


def make_durable(path: str) -> None:
    """Waits until a local file or folder is on its disk. A remote one is once it is closed."""
    if name := local(path):
        with reported(path):
            descriptor = os.open(name, os.O_RDONLY)
            try:
                _sync(descriptor)
            finally:
                os.close(descriptor)


def rename(path: str, target: str) -> None:
    """Replaces `target`. On an object store this is a copy, which appears whole or not at all."""
    if name := local(path):
        with reported(path):
            os.replace(name, target.removeprefix("file://"))
    else:
        tf.io.gfile.rename(path, target, overwrite=True)


def remove(path: str) -> None:
    """Removes a file, or a link and not what it leads to."""
    with reported(path):
        os.unlink(name) if (name := local(path)) else tf.io.gfile.remove(path)


def make_folder(path: str) -> None:
    with reported(path):
        os.makedirs(name, exist_ok=True) if (name := local(path)) else tf.io.gfile.makedirs(path)


def remove_empty_folder(path: str) -> None:
    """Never takes a file with it. A folder that stays does no harm, so failures pass."""
    with contextlib.suppress(OSError, tf.errors.OpError):
        if name := local(path):
            os.rmdir(name)
        elif not entries(path):
            tf.io.gfile.remove(f"{path}/")  # The object that stands for the folder, if any.
