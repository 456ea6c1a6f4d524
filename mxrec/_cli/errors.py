"""The faults that the command reports as one line, with no traceback."""

import contextlib
from collections.abc import Iterator

from mxrec import errors


class InputError(Exception):
    """A fault in what the user supplied."""


@contextlib.contextmanager
def input_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, errors.OpError) as error:
        raise InputError(getattr(error, "message", error)) from error
