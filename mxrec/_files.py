"""Paths on any of TensorFlow's file systems."""

import contextlib
import importlib
import os
import re
import tempfile
from collections.abc import Iterator

import tensorflow as tf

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


@contextlib.contextmanager
def written_locally(folder: str) -> Iterator[str]:
    """A local folder whose files end up in `folder`, those at its top last.

    TensorFlow renames and rereads a SavedModel's files as it writes, which object stores do badly.
    """
    if "://" not in folder:
        yield folder
        return
    with tempfile.TemporaryDirectory() as local:
        yield local
        for parent, _, names in os.walk(local, topdown=False):
            target = folder.rstrip("/") + parent.removeprefix(local)
            tf.io.gfile.makedirs(target)
            for name in names:
                tf.io.gfile.copy(f"{parent}/{name}", f"{target}/{name}", overwrite=True)


def make_durable(path: str) -> None:
    """Waits until a local file or folder is on its disk. A remote one is once it is closed."""
    path = path.removeprefix("file://")
    if "://" not in path:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def damaged(path: str, problem: str) -> tf.errors.DataLossError:
    return tf.errors.DataLossError(None, None, f"{path} {problem}.")


def size_of(path: str) -> int:
    """Raises DataLossError if the file is missing."""
    try:
        return tf.io.gfile.stat(path).length
    except tf.errors.NotFoundError:
        raise damaged(path, "is missing") from None
