"""One writer at a time for a local folder."""

import contextlib
import errno
import fcntl
import os
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from mxrec._checkpoint import files

NAME = ".mxrec-lock"

_NO_LOCKS = errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP


def taken(folder: str) -> tf.errors.AbortedError:
    return tf.errors.AbortedError(
        None,
        None,
        f"Another process or thread is saving to {folder}. Save when it has finished, or give each "
        "a directory of its own.",
    )


@contextlib.contextmanager
def held(folder: str) -> Iterator[bool]:
    """Makes the folder and locks it. Gives False where its file system has no locks.

    The kernel holds the lock, so it ends with its process: a file that a crash leaves blocks
    nobody. NFS locks only what is open for writing, which rules out the folder itself.
    """
    files.make_folder(folder)
    if (path := files.local(f"{folder}/{NAME}")) is None:
        yield False
        return
    with contextlib.ExitStack() as release:
        with files.reported(path):
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            release.callback(_quietly, os.close, descriptor)
            locked = _lock(descriptor, path, folder)
        # It goes while still locked, so whoever locks this file next sees that it has no name.
        release.callback(_quietly, os.unlink, path)
        yield locked


def _lock(descriptor: int, path: str, folder: str) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(descriptor), os.stat(path)):
            return True
    except (BlockingIOError, FileNotFoundError):
        pass
    except OSError as error:
        if error.errno in _NO_LOCKS:
            return False
        raise
    raise taken(folder)


def _quietly(call: Callable[[Any], None], argument: Any) -> None:
    with contextlib.suppress(OSError):
        call(argument)
