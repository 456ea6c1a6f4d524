"""TensorFlow's file systems, as one driver of fsspec."""

import contextlib
import datetime
import importlib
import io
from collections.abc import Iterator
from typing import Any

import fsspec
import tensorflow as tf

from mxrec._tf import tf_internals


@contextlib.contextmanager
def _standard_errors(path: str) -> Iterator[None]:
    try:
        yield
    except tf.errors.NotFoundError:
        raise FileNotFoundError(path) from None


def _with_root(path: str) -> str:
    """tensorflow-io recognises a bucket only by the slash after it."""
    return f"{path}/" if "://" in path and path.count("/") == 2 and path[:4] != "ram:" else path


class _Output(io.RawIOBase):
    """TensorFlow's own file objects lack much of what Arrow and zipfile expect of one."""

    def __init__(self, path: str) -> None:
        self._file = tf.io.gfile.GFile(path, "wb")

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._file.write(data := bytes(data))
        return len(data)

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._file.close()


class TensorFlowFileSystem(fsspec.AbstractFileSystem):
    """Paths keep their scheme, by which TensorFlow chooses among its own file systems."""

    protocol = "tensorflow"

    def has_scheme(self, scheme: str) -> bool:
        # tensorflow-io adds its schemes when it is imported, which works on TensorFlow 2.16 only.
        if scheme not in tf.io.gfile.get_registered_schemes() and tf.__version__[:5] == "2.16.":
            with contextlib.suppress(ImportError):
                importlib.import_module("tensorflow_io")
        return scheme in tf.io.gfile.get_registered_schemes()

    def info(self, path: str) -> dict[str, Any]:
        with _standard_errors(path):
            found = tf.io.gfile.stat(_with_root(path))
        kind = "directory" if found.is_directory else "file"
        return {"name": path, "size": found.length, "type": kind}

    def modified(self, path: str) -> datetime.datetime:
        with _standard_errors(path):
            return datetime.datetime.fromtimestamp(tf.io.gfile.stat(path).mtime_nsec / 1e9)

    def ls(self, path: str, detail: bool = True) -> list[Any]:
        # On S3 only the listing itself tells a failure from a folder that has become empty.
        names = tf_internals.list_unchecked if path.startswith("s3://") else tf.io.gfile.listdir
        with _standard_errors(path):
            paths = [f"{path}/{name}" for name in names(_with_root(path))]
        return list(map(self.info, paths)) if detail else paths

    def open(self, path: str, mode: str = "rb") -> Any:
        return _Output(path) if mode == "wb" else tf.io.gfile.GFile(path, mode)

    def mv(self, path: str, target: str) -> None:
        tf.io.gfile.rename(path, target, overwrite=True)

    def rm_file(self, path: str) -> None:
        tf.io.gfile.remove(path)

    def makedirs(self, path: str, exist_ok: bool = True) -> None:
        tf.io.gfile.makedirs(path)

    def rmdir(self, path: str) -> None:
        tf.io.gfile.remove(f"{path}/")
