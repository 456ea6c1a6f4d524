"""Checks on plain Python arguments."""

import math
import numbers
from typing import Any

import numpy as np

INT64_MIN = -(2**63)
INT64_MAX = 2**63 - 1


def is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def is_positive_integer(value: Any) -> bool:
    return is_integer(value) and value > 0


def integer(name: str, value: Any, low: int = INT64_MIN, high: int = INT64_MAX) -> int:
    if not is_integer(value):
        raise TypeError(f"`{name}` must be an integer. Received: {name}={value!r}")
    if not low <= int(value) <= high:
        raise ValueError(f"`{name}` must be from {low} to {high}. Received: {name}={value}")
    return int(value)


def optional_integer(
    name: str, value: Any, low: int = INT64_MIN, high: int = INT64_MAX
) -> int | None:
    return None if value is None else integer(name, value, low, high)


def positive_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise ValueError(f"`{name}` must be a positive number. Received: {name}={value!r}")
    return float(value)


def finite_number(name: str, value: Any, low: float) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and low <= float(value) < math.inf):
        raise ValueError(
            f"`{name}` must be a finite number of at least {low}. Received: {name}={value!r}"
        )
    return float(value)


def float32(name: str, value: float) -> float:
    """For a number that must turn into neither 0 nor infinity as a float32."""
    limits = np.finfo(np.float32)
    if value and not float(limits.tiny) <= abs(value) <= float(limits.max):
        raise ValueError(f"`{name}` is beyond the range of float32. Received: {name}={value!r}")
    return value


def boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"`{name}` must be True or False. Received: {name}={value!r}")
    return bool(value)


def choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not (isinstance(value, str) and value.lower() in choices):
        raise ValueError(f"`{name}` must be one of {choices}. Received: {name}={value!r}")
    return value.lower()


_MODES = ("sum", "mean", "max", "sqrtn")


def mode(name: str, value: Any) -> str:
    if isinstance(value, str) and value in _MODES:
        return value
    if is_integer(value) and 0 <= value <= 2:
        return _MODES[value]
    raise ValueError(
        f"`{name}` must be 'sum', 'mean', 'max' or 'sqrtn' (or 0, 1, 2 for the first three). "
        f"Received: {name}={value!r}"
    )


def table_names(wanted: Any, names: list[str], owner: str) -> list[str]:
    """The argument `tables`, where None stands for all of the `names` that `owner` has."""
    if wanted is None:
        return names
    if isinstance(wanted, str) or not all(isinstance(name, str) for name in wanted):
        raise TypeError(f"`tables` must be a list of table names. Received: tables={wanted!r}")
    if unknown := set(wanted) - set(names):
        raise ValueError(f"{owner} has no table {sorted(unknown)}. It has {names}.")
    return list(wanted)


def told_apart(names: list[str]) -> list[str]:
    """Tables that share a name get their place after it, as in `ids:1`."""
    return [name if names.count(name) == 1 else f"{name}:{i}" for i, name in enumerate(names)]
