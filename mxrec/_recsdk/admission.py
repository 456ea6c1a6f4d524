"""The thresholds of admission and eviction, as RecSDK's lookups and specs give them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from mxrec._base import arguments
from mxrec._config.thresholds import Thresholds

_NAMES = "access_threshold", "eviction_threshold", "faae_coefficient"


def parse(access: Any, eviction: Any, coefficient: Any) -> Thresholds:
    """In RecSDK, -1 turns a threshold off, and a coefficient needs no threshold to weigh."""
    limits = [None if arguments.is_integer(x) and x == -1 else x for x in (access, eviction)]
    values = *limits, 1 if coefficient is None else coefficient
    return Thresholds.of(dict(zip(_NAMES, values, strict=True)))


def parse_config(config: Any) -> Thresholds:
    config = {} if config is None else config
    if not isinstance(config, Mapping) or not set(config) <= set(_NAMES):
        error = ValueError if isinstance(config, Mapping) else TypeError
        raise error(
            f"`access_and_evict_config` must be None, or a dict with any of {_NAMES}. "
            f"Received: access_and_evict_config={config!r}"
        )
    return parse(*map(config.get, _NAMES))


def joined(own: Thresholds, theirs: Thresholds, source: str, table_name: str) -> Thresholds:
    """A table's thresholds, with those that it lacks taken from a lookup's `source`."""
    if theirs.access_threshold is None and theirs.faae_coefficient != 1:
        # It would weigh counts towards the table's threshold, if there is one.
        weight = 1 if own.access_threshold is None else theirs.faae_coefficient
        theirs = Thresholds(own.access_threshold, theirs.eviction_threshold, weight)
    result = own
    for names in (("access_threshold", "faae_coefficient"), ("eviction_threshold",)):
        ours, given = ({name: getattr(of, name) for name in names} for of in (own, theirs))
        if ours[names[0]] is None:
            result = dataclasses.replace(result, **given)
        elif given[names[0]] is not None and given != ours:
            raise ValueError(
                f"{source} has {given}, but table '{table_name}' already has {ours}. Give a "
                "table and all of its lookups the same thresholds."
            )
    return result
