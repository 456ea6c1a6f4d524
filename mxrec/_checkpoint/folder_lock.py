"""One writer at a time for a local folder."""

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import Any

from mxrec import errors
from mxrec._checkpoint import files

NAME = ".mxrec-lock"
# An erase holds the lock for a moment, which must not end a training run.
_WAIT_SECONDS = 2.0
# The locks whose release failed, by path. The next use of the path tries again.
_unreleased: dict[str, Any] = {}
_NO_LOCKS = errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP


def taken(folder: str) -> Exception:
    return errors.AbortedError(
        None,
        None,
        f"Another process or thread is saving to {folder}. Save when it has finished, or give each "
        "a directory of its own.",
    )


@contextlib.contextmanager
def locked(folder: str, name: str = NAME, wait: float = _WAIT_SECONDS) -> Iterator[bool]:
    """Makes the folder and locks it. Yields False if its file system has no locks.

    The kernel holds the lock, so it ends with its process, and a crash blocks nobody.
    """
    import filelock  # It is slow to import, and readers take no lock.

    files.make_folder(folder)
    if (path := files.local(f"{folder}/{name}")) is None:
        yield False
        return
    if path in _unreleased:
        _release(path, _unreleased.pop(path))
    lock = filelock.FileLock(path, timeout=wait, fallback_to_soft=False, thread_local=False)
    with files.reported(path):
        try:
            lock.acquire()
        except filelock.Timeout:
            raise taken(folder) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
    try:
        yield lock.is_locked
    finally:
        # The file goes while it is locked, so whoever locks it next sees that it has no name.
        with contextlib.suppress(OSError):
            os.unlink(path)
        _release(path, lock)


def _release(path: str, lock: Any) -> None:
    try:
        lock.release(force=True)
    except OSError:
        _unreleased[path] = lock
