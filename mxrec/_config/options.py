"""Dataclasses whose fields are a layer's arguments."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self


@dataclasses.dataclass(frozen=True)
class Options:
    """A dataclass that checks a layer's arguments, and can give them back for its config.

    A field of type `Annotated[T, check]` holds `check(name, argument)`. A field that is itself an
    `Options` is a group of arguments. Any other field is not an argument.
    """

    @classmethod
    def of(cls, given: Mapping[str, Any], **others: Any) -> Self:
        for field in dataclasses.fields(cls):
            if isinstance(field.type, type) and issubclass(field.type, Options):
                others[field.name] = field.type.of(given)
            for check in getattr(field.type, "__metadata__", ()):
                others[field.name] = check(field.name, given[field.name])
        return cls(**others)

    def arguments(self) -> dict[str, Any]:
        """Returns the arguments from which `of` would rebuild this object, in JSON's types."""
        found: dict[str, Any] = {}
        for field in dataclasses.fields(self):
            if isinstance(value := getattr(self, field.name), Options):
                found |= value.arguments()
            elif hasattr(field.type, "__metadata__"):
                value = getattr(value, "config", value)  # A Keras object, serialised.
                found[field.name] = (list(value) or None) if isinstance(value, list) else value
        return found
