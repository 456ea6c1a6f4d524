"""The errors that checkpoints raise.

Where TensorFlow is installed, each is the class of the same name in `tf.errors`.
"""

import sys
from typing import Any


class _OpError(Exception):
    def __init__(self, _node: None, _op: None, message: str) -> None:
        super().__init__(message)
        self.message = message


def _error(name: str, base: type) -> Any:
    tf = sys.modules.get("tensorflow")
    return getattr(tf.errors, name) if tf else type(name, (base,), {})


OpError = _error("OpError", _OpError)
AbortedError = _error("AbortedError", OpError)
AlreadyExistsError = _error("AlreadyExistsError", OpError)
DataLossError = _error("DataLossError", OpError)
FailedPreconditionError = _error("FailedPreconditionError", OpError)
NotFoundError = _error("NotFoundError", OpError)
PermissionDeniedError = _error("PermissionDeniedError", OpError)
ResourceExhaustedError = _error("ResourceExhaustedError", OpError)
UnavailableError = _error("UnavailableError", OpError)
UnknownError = _error("UnknownError", OpError)
