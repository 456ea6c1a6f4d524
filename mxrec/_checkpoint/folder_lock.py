"""One writer at a time for a local folder."""

import contextlib
import errno
import os
from collections.abc import Iterator

from mxrec import errors
from mxrec._checkpoint import files

NAME = ".mxrec-lock"
_NO_LOCKS = errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP


def taken(folder: str) -> Exception:
    return errors.AbortedError(
        None,
        None,
        f"Another process or thread is saving to {folder}. Save when it has finished, or give each "
        "a directory of its own.",
    )


@contextlib.contextmanager
def locked(folder: str) -> Iterator[bool]:
    """Makes the folder and locks it. Yields False if its file system has no locks.

    The kernel holds the lock, so it ends with its process, and a crash blocks nobody.
    """
    import filelock  # It is slow to import, and readers take no lock.

    files.make_folder(folder)
    if (path := files.local(f"{folder}/{NAME}")) is None:
        yield False
        return
    lock = filelock.FileLock(path, blocking=False, fallback_to_soft=False)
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
        with contextlib.suppress(OSError):
            lock.release()
