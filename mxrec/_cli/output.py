"""The `mxrec` command's standard output, whose faults are the user's to hear of in one line."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from mxrec._cli.errors import OutputError


class Output:
    """Stands in for a text stream."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.replaced = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._reported():
            try:
                return self._stream.write(text)
            except UnicodeEncodeError:
                self.replaced = True
                encoding = self._stream.encoding
                return self._stream.write(text.encode(encoding, "replace").decode(encoding))

    def flush(self) -> None:
        with self._reported():
            self._stream.flush()

    @contextlib.contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # Python would fail again at exit, as it flushes what is left.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            raise OutputError(f"cannot write to standard output: {error.strerror}") from error


@contextlib.contextmanager
def checked() -> Iterator[Output]:
    """Raises OutputError unless all that is printed in the block has been written at its end."""
    if sys.stdout is None:
        raise OutputError("cannot write to standard output: it is closed")
    output = Output(sys.stdout)
    with contextlib.redirect_stdout(output):  # type: ignore[type-var]
        try:
            yield output
        finally:
            output.flush()
