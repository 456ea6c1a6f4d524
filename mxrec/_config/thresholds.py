"""The arguments that set admission and eviction, of a layer or a `FeatureSpec`."""

import dataclasses
from typing import Any

from mxrec._base import arguments

_MAX_COUNT = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Thresholds:
    access_threshold: int | None
    eviction_threshold: int | None
    faae_coefficient: int

    @classmethod
    def parse(cls, access: Any, eviction: Any, coefficient: Any) -> "Thresholds":
        if access is not None:
            access = arguments.integer("access_threshold", access, 0, _MAX_COUNT)
        coefficient = arguments.integer("faae_coefficient", coefficient, 1, _MAX_COUNT)
        if access is None and coefficient != 1:
            raise ValueError(
                f"faae_coefficient={coefficient} weighs a key's count towards `access_threshold`. "
                "Give that too, or leave it out."
            )
        eviction = arguments.optional_integer("eviction_threshold", eviction, low=0)
        return cls(access, eviction, coefficient)

    @classmethod
    def of_recsdk(cls, access: Any, eviction: Any, coefficient: Any) -> "Thresholds":
        """There -1 turns a threshold off, and a coefficient may be given with nothing to weigh."""
        access, eviction = (
            None if arguments.is_integer(value) and value == -1 else value
            for value in (access, eviction)
        )
        weight = 1 if coefficient is None else coefficient
        weight = arguments.integer("faae_coefficient", weight, 1, _MAX_COUNT)
        return dataclasses.replace(cls.parse(access, eviction, 1), faae_coefficient=weight)

    def joined(self, theirs: "Thresholds", source: str, table_name: str) -> "Thresholds":
        """A table's thresholds, with those that it lacks taken from a lookup's `source`."""
        if theirs.access_threshold is None and theirs.faae_coefficient != 1:
            # It would weigh counts towards the table's threshold, if there is one.
            weight = 1 if self.access_threshold is None else theirs.faae_coefficient
            theirs = Thresholds(self.access_threshold, theirs.eviction_threshold, weight)
        result = self
        for names in (("access_threshold", "faae_coefficient"), ("eviction_threshold",)):
            ours, given = ({name: getattr(of, name) for name in names} for of in (self, theirs))
            if ours[names[0]] is None:
                result = dataclasses.replace(result, **given)
            elif given[names[0]] is not None and given != ours:
                raise ValueError(
                    f"{source} has {given}, but table '{table_name}' already has {ours}. Give a "
                    "table and all of its lookups the same thresholds."
                )
        return result
