"""Files, on a local disk or on any file system of fsspec.

A path counts as absent only if its file system says so. Every other failure raises an `OpError`.
Local paths go straight to the operating system, because a save needs `fsync` and links, and because
fsspec and TensorFlow both leave out of a listing whatever they failed to read.
"""

import contextlib
import dataclasses
import errno
import importlib.util
import os
import posixpath
import stat
import sys
from collections.abc import Iterator
from typing import Any

from mxrec import errors

_ERRORS = {
    FileNotFoundError: errors.NotFoundError,
    FileExistsError: errors.AlreadyExistsError,
    PermissionError: errors.PermissionDeniedError,
    errno.EROFS: errors.PermissionDeniedError,
    **dict.fromkeys((NotADirectoryError, IsADirectoryError), errors.FailedPreconditionError),
    **dict.fromkeys(
        (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMFILE), errors.ResourceExhaustedError
    ),
}
_BUILT_INTO_TENSORFLOW = "gs", "ram"
_ABSENT = FileNotFoundError, NotADirectoryError


def path_of(path: str | os.PathLike[str]) -> str:
    """Returns the path as text. Raises ValueError if there is no file system for it."""
    text = os.path.expanduser(path)
    if not text or "\0" in text:
        raise ValueError(f"A path must name a folder. Received: {text!r}")
    if local(text) is None:
        driver(text)
    return text


def local(path: str) -> str | None:
    """Returns the operating system's name for a path, or None for a remote one."""
    path = path.removeprefix("file://")
    return None if "://" in path else path


def _scheme(path: str) -> str:
    return path.partition("://")[0] if "://" in path else ""


def driver(path: str) -> Any:
    """Returns TensorFlow's file system for the path if it has one, and otherwise fsspec's own."""
    import fsspec  # It is slow to import, and most paths are local.

    scheme, is_installed = _scheme(path), importlib.util.find_spec
    may_have_it = scheme in _BUILT_INTO_TENSORFLOW or is_installed("tensorflow_io")
    if sys.modules.get("tensorflow") or (may_have_it and is_installed("tensorflow")):
        fsspec.register_implementation("tensorflow", "mxrec._tf.file_system.TensorFlowFileSystem")
        if fsspec.filesystem("tensorflow").has_scheme(scheme):
            return fsspec.filesystem("tensorflow")
    try:
        return fsspec.url_to_fs(path, use_listings_cache=False)[0]
    except (ImportError, ValueError) as error:
        raise ValueError(
            f"There is no file system for '{path}': {error}. Use a local folder, or install "
            "fsspec's driver for it. mxrec's extra `s3` brings the one for s3://."
        ) from error


@contextlib.contextmanager
def reported(path: str) -> Iterator[None]:
    """Turns an OSError into the matching `OpError`."""
    try:
        yield
    except OSError as error:
        kind = _ERRORS.get(type(error)) or _ERRORS.get(error.errno, errors.UnknownError)
        raise kind(None, None, f"{error.filename or path}: {error.strerror or error}") from error


@contextlib.contextmanager
def reaching(path: str) -> Iterator[tuple[Any, Any]]:
    """Yields the path's local name or else its driver, and makes every failure an `OpError`."""
    name = local(path)
    try:
        with reported(path):
            yield name, None if name else driver(path)
    except Exception as error:
        # Each driver has exceptions of its own for a request that fails.
        if name or isinstance(error, errors.OpError | TypeError | ValueError):
            raise
        raise errors.UnavailableError(None, None, f"{path}: {error}") from error


def damaged(path: str, problem: str) -> Exception:
    return errors.DataLossError(None, None, f"{path} {problem}.")


def inconsistent(path: str) -> Exception:
    message = f"{path} is there by one answer of its file system, and not by another. Try again."
    return errors.UnavailableError(None, None, message)


@dataclasses.dataclass(frozen=True)
class Status:
    bytes: int
    changed: int  # in nanoseconds, by the file system's clock
    is_folder: bool


def status(path: str) -> Status | None:
    """Returns None if there is nothing at `path`."""
    with reaching(path) as (name, remote), contextlib.suppress(*_ABSENT):
        if name:
            found = os.stat(name)
            return Status(found.st_size, found.st_ctime_ns, stat.S_ISDIR(found.st_mode))
        if (info := remote.info(path))["type"] == "directory":
            return Status(0, 0, True)
        return Status(info["size"], int(remote.modified(path).timestamp() * 1e9), False)
    if _scheme(path) not in ("", "file", "memory", *_BUILT_INTO_TENSORFLOW):
        _confirm_absent(path.rstrip("/"))
    return None


def _confirm_absent(path: str) -> None:
    """Checks a "not found", which may be a mistyped bucket or, from tensorflow-io, any failure."""
    folder, _, name = path.rpartition("/")
    if folder.endswith("/"):
        message = f"{path} does not answer. It does not exist, refuses this client, or is down."
        raise errors.UnavailableError(None, None, message)
    if _is_object_store(driver(path)):
        # A bucket that refuses to describe itself exists.
        with contextlib.suppress(errors.PermissionDeniedError):
            status("/".join(path.split("/")[:3]))
    elif name in entries(folder):
        raise inconsistent(path)


def confirm_empty(folder: str, name: str) -> None:
    """Checks that a folder with no entries lacks `name`. HDFS lists nothing if a listing fails."""
    if local(folder) is None and status(f"{folder}/{name}") is not None:
        raise inconsistent(folder)


def _missing(path: str) -> Exception:
    """A file that its folder still lists is not lost, unless it is a link that leads nowhere."""
    folder, name = posixpath.split(path)
    if name in entries(folder or ".") and not is_link(path):
        return inconsistent(path)
    return damaged(path, "is missing")


def required(path: str) -> Status:
    """Raises DataLossError if the file is missing."""
    if (found := status(path)) is None:
        raise _missing(path)
    return found


def is_link(path: str) -> bool:
    """The path must have been listed. A wrong "no" could delete what a link leads to."""
    with reported(path):
        try:
            return (name := local(path)) is not None and stat.S_ISLNK(os.lstat(name).st_mode)
        except FileNotFoundError:
            if os.path.basename(path) in entries(os.path.dirname(path)):
                raise inconsistent(path) from None
    return False  # It was deleted after it was listed.


def entries(folder: str) -> list[str]:
    """Returns the names in a folder, or none if there is no such folder."""
    with reaching(folder) as (name, remote), contextlib.suppress(*_ABSENT):
        if name:
            return os.listdir(name)
        # An object store also lists the object that stands for the folder itself.
        paths = {path.rstrip("/") for path in remote.ls(folder, detail=False)}
        return [posixpath.basename(path) for path in paths - {remote._strip_protocol(folder)}]
    if (found := status(folder)) and found.is_folder:
        raise inconsistent(folder)
    return []


@contextlib.contextmanager
def _opened(path: str, mode: str) -> Iterator[Any]:
    with (
        reaching(path) as (name, remote),
        open(name, mode) if name else remote.open(path, mode) as file,
    ):
        yield file


@contextlib.contextmanager
def reading(path: str) -> Iterator[Any]:
    try:
        with _opened(path, "rb") as file:
            yield file
    except errors.NotFoundError:
        raise _missing(path) from None


@contextlib.contextmanager
def writing(path: str, durable: bool = True) -> Iterator[Any]:
    """If `durable`, the file is on its disk when the block ends."""
    with _opened(path, "wb") as file:
        file.write(b"")  # TensorFlow creates a file at the first write.
        yield file
        if durable and local(path):
            file.flush()
            _sync(file.fileno())


def start_writeback(path: str, file: Any, offset: int) -> None:
    """Has the disk start on a local file from `offset` on, so that its final sync is short."""
    if local(path):
        with contextlib.suppress(OSError):  # It is only a hint.
            os.posix_fadvise(file.fileno(), offset, 0, os.POSIX_FADV_DONTNEED)


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network mounts have no such call, above all for a folder.
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
            raise


def make_durable(path: str) -> None:
    """Waits until a local file or folder is on its disk. A remote file is once it is closed."""
    if name := local(path):
        with reported(path):
            descriptor = os.open(name, os.O_RDONLY)
            try:
                _sync(descriptor)
            finally:
                os.close(descriptor)


def _is_object_store(remote: Any) -> bool:
    """These have neither folders nor renames. Their drivers are fsspec's asynchronous ones."""
    return remote.async_impl


def rename(path: str, target: str) -> None:
    """Replaces `target`. On an object store this is a copy, which appears whole or not at all."""
    with reaching(path) as (name, remote):
        if name:
            os.replace(name, target.removeprefix("file://"))
        elif _is_object_store(remote):
            remote.cp_file(path, target)  # `mv` would read the path as a glob pattern.
            remote.rm_file(path)
        else:
            remote.mv(path, target)


def remove(path: str) -> None:
    """Removes a file, or a link and not what it leads to."""
    with reaching(path) as (name, remote):
        os.unlink(name) if name else remote.rm_file(path)


def make_folder(path: str) -> None:
    with reaching(path) as (name, remote):
        if name or not _is_object_store(remote):  # There it would create a missing bucket.
            (os if name else remote).makedirs(name or path, exist_ok=True)


def remove_empty_folder(path: str) -> None:
    """Never removes a file. A folder that stays does no harm, so failures are ignored."""
    with contextlib.suppress(OSError, errors.OpError):
        if name := local(path):
            os.rmdir(name)
        elif not entries(path):
            with reaching(path) as (_, remote):
                # An object store may have an object that stands for the folder.
                remote.rm_file(f"{path}/") if _is_object_store(remote) else remote.rmdir(path)
