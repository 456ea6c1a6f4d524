"""The process's settings, and the registry of its live tables."""

import contextlib
import contextvars
import dataclasses
import weakref
from collections.abc import Iterator
from typing import Any


@dataclasses.dataclass(frozen=True)
class Settings:
    use_dynamic: bool = True
    use_dynamic_expansion: bool = False
    max_pending_bytes: int = 2**30
    timeout: float = 600.0
    wire_dtype: str = "float32"


@dataclasses.dataclass
class Runtime:
    settings: Settings = dataclasses.field(default_factory=Settings)
    initialized: bool = False
    frozen: bool = False
    tables: weakref.WeakSet[Any] = dataclasses.field(default_factory=weakref.WeakSet)
    # The FeatureSpec of each table's timestamps, by table name; under None, that of all others.
    timestamp_specs: dict[str | None, Any] = dataclasses.field(default_factory=dict)


current = Runtime()


@contextlib.contextmanager
def set_to(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    """Gives a context variable a value for the length of a block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
