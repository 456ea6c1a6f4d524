"""The keys that a user asks for: Python values, words of a command, or the cells of a file."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mxrec._base import arguments
from mxrec._checkpoint.tools.hashes import key_of

MOST_KEYS = 1_000_000
_INTEGER = re.compile(r"([+-]?[0-9]{1,20})([.,]0+)?")
_ROUNDED = re.compile(r"[+-]?[0-9]([.,][0-9]+[Ee]\+?|[Ee]\+)[0-9]{2}")
# `dump` and spreadsheets write text as 'x or as ="x". Pasted text may have invisible marks.
_MARKS = "\u200b\u200e\u200f\u202a\u202c\ufeff"
_DRESSED = re.compile(rf"""[\s{_MARKS}]*(?:="(.*)"|'?(.*?))[\s{_MARKS}]*""", re.DOTALL)


class Text(str):
    """A key that was typed. It may be an integer or a string id, and the table shows which."""

    __slots__ = ()


def _bare(text: str) -> str:
    match = _DRESSED.fullmatch(text)
    return (match[1] or match[2] or "") if match else text


def is_integer(text: str) -> bool:
    return bool(_INTEGER.fullmatch(_bare(text)))


def refuse_rounded(text: str) -> None:
    """Raises for an id that has been through a float, and so may now be another person's."""
    match = _INTEGER.fullmatch(text := _bare(text))
    if _ROUNDED.fullmatch(text) or (match and match[2] and abs(int(match[1])) >= 2**53):
        raise ValueError(
            f"{text} is an id that a spreadsheet or a float column has rounded, so its last digits "
            "are lost. Export the ids again, with their column as text."
        )


def _meanings(key: Any) -> set[int]:
    """Returns the keys that this may stand for. As in a layer, uint64 ids wrap to int64."""
    if isinstance(key, Text):
        refuse_rounded(key)
        match = _INTEGER.fullmatch(bare := _bare(key))
        numbers = [int(match[1])] if match and -(2**63) <= int(match[1]) < 2**64 else []
        return set().union(*map(_meanings, {str(key), key.strip(), bare, *numbers}))
    if isinstance(key, str | bytes):
        return {key_of(key.encode(errors="surrogateescape") if isinstance(key, str) else key)}
    if not arguments.is_integer(key):
        raise TypeError(f"A key must be an integer or a string. Received: {key!r}")
    return {(arguments.integer("keys", key, high=2**64 - 1) + 2**63) % 2**64 - 2**63}


class Keys:
    """`candidates` has every key that they may stand for, sorted.

    `headings` are the cells of a file that were taken for its title or header.
    """

    def __init__(self, given: Iterable[Any], headings: Sequence[str] = ()) -> None:
        if isinstance(given, str | bytes) or not isinstance(given, Iterable):
            raise TypeError(f"`keys` must be a list of integers or strings. Received: {given!r}")
        listed = list(np.ravel(given) if hasattr(given, "__array__") else given)  # type: ignore[call-overload]
        if not 1 <= len(listed) <= MOST_KEYS:
            raise ValueError(f"Give from 1 to {MOST_KEYS:,} keys. Received: {len(listed):,} keys.")
        self._given = list(
            dict.fromkeys(x.item() if isinstance(x, np.generic) else x for x in listed)
        )
        self._headings = [Text(heading) for heading in headings]
        labels = enumerate([*self._given, *self._headings])
        pairs = ((place, key) for place, label in labels for key in _meanings(label))
        self._places, self._keys = np.fromiter(pairs, np.dtype((np.int64, 2))).T
        self.candidates = np.unique(self._keys)

    def __len__(self) -> int:
        return len(self._given)

    def settle(self, found: np.ndarray) -> tuple[np.ndarray, list[Any]]:
        """Takes the candidates that the table has, and raises if they leave a doubt.

        Returns the keys that are meant, and those of the given ones that were not found.
        """
        is_found, labels = np.isin(self._keys, found), [*self._given, *self._headings]
        counts = np.bincount(self._places[is_found], minlength=len(labels))
        for place in np.flatnonzero(counts[len(self) :]):
            raise ValueError(
                f"{self._headings[place]!r} looks like the file's header, but the table has such a "
                "key. Put the header `key` on the file's first line."
            )
        for place in np.flatnonzero(counts > 1):
            raise ValueError(
                f"{labels[place]!r} can be read as more than one key of the table, such as an "
                "integer and a string. Pass the exact value to the function in mxrec.checkpoints."
            )
        is_meant = (is_found | (counts[self._places] == 0)) & (self._places < len(self))
        missing = [self._given[place] for place in np.flatnonzero(counts[: len(self)] == 0)]
        return np.unique(self._keys[is_meant]), missing
