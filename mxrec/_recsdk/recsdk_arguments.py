"""Checks or refuses the arguments of Ascend RecSDK's calls that have no effect in mxrec.

docs/from-recsdk.md lists them with the reasons, and a test keeps that list complete.
"""

import dataclasses
import difflib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from mxrec._base import arguments
from mxrec._comm import launchers
from mxrec._config.table_config import Thresholds

Rule = Callable[[str, Any], object]


@dataclasses.dataclass(frozen=True)
class Refused:
    """A rule that refuses an argument which would change results, unless its value is harmless."""

    why: str
    is_harmless: Callable[[Any], Any] = lambda _: False

    def __call__(self, name: str, value: Any) -> None:
        if not self.is_harmless(value):
            raise ValueError(f"mxrec cannot honour {name}={value!r}. {self.why}")


def _at_least(low: int) -> Rule:
    return functools.partial(arguments.integer, low=low)


def _anything(_name: str, _value: Any) -> None:
    """Accepts any value, for an argument that RecSDK itself neither checks nor reads."""


def _is_own_rank(value: Any) -> bool:
    alone = launchers.rank_count() == 1
    return value == (0 if alone else launchers.variable(launchers.current().rank, least=0))


def _is_float32(dtype: Any) -> bool:
    return getattr(dtype, "name", getattr(dtype, "__name__", dtype)) == "float32"


_BY_LAUNCHER = "The launcher sets the ranks, and has started others. Leave it out, and use mpirun."

RULES: dict[str, dict[str, Rule]] = {
    "init": {
        "max_steps": _at_least(-1),
        "train_steps": _at_least(-1),
        "eval_steps": _at_least(-1),
        "save_steps": _at_least(-1),
        "train_interval": _at_least(-1),
        "prefetch_batch_number": _at_least(1),
        "if_load": arguments.boolean,
        "bind_cpu": arguments.boolean,
        "use_lccl": arguments.boolean,
        "use_hot": _anything,
        "use_mpi": _anything,
        "use_shm_swap": _anything,
        "save_checkpoint_due_time": _at_least(1),
        "save_delta_checkpoints_secs": _at_least(1),
        "rank_id": Refused(_BY_LAUNCHER, _is_own_rank),
        "rank_size": Refused(_BY_LAUNCHER, lambda value: value == launchers.rank_count()),
        "is_incremental_checkpoint": Refused(
            "No setting makes it save. Leave it out, and give fit the callback "
            "mxrec.callbacks.Checkpoint(directory, delta=True, every_seconds=...).",
            lambda value: not value,
        ),
        "restore_model_version": Refused(
            "No setting picks a checkpoint. Leave it out, and call "
            "mxrec.restore_checkpoint(model, directory, step=...)."
        ),
        "recent_key_count_threshold": Refused(
            "A delta holds every row that has changed. Leave it out, and keep rare keys out of "
            "the table with `access_threshold`.",
            lambda value: value == 0,
        ),
    },
    "create_table": {
        "shard_num": _at_least(1),
        "fusion_optimizer_var": arguments.boolean,
        "hashtable_threshold": _at_least(0),
        "enable_merge": Refused(
            "Merged tables would share the row of an id that is in both. Leave it out. To share "
            "rows, look both features up in one table; for one lookup of many tables, use "
            "mxrec.SparseEmbeddingCollection.",
            lambda value: not value,
        ),
        "value_dtype": Refused(
            'As in RecSDK, it must be float32. For rows of 16 bits, pass row_dtype="bfloat16" or '
            '"float16".',
            _is_float32,
        ),
        "optimizer_list": Refused(
            "A table has one optimizer, which is Keras's. Pass it as `optimizer`, such as "
            "optimizer=keras.optimizers.Adam(0.001)."
        ),
        "mode": Refused("It chooses among Ascend's pipelines. Leave it out."),
        "apply_gradients_strategy": Refused(
            "A step always adds up the gradients of a key before it applies them. Leave it out.",
            lambda value: value == "sum_same_id_gradients_and_apply",
        ),
    },
    "sparse_lookup": {
        "modify_graph": arguments.boolean,
        "dim": _anything,
        "feature_spec_name_ids_dict": _anything,
        "multi_lookup": _anything,
        "lookup_ids": _anything,
    },
    "FeatureSpec": {"batch_size": _at_least(1)},
}


def sift(call: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Checks the arguments that have a rule and are not None. Returns those that have no rule."""
    rules = RULES[call]
    for name, value in given.items():
        if name in rules and value is not None:
            rules[name](name, value)
    return {name: value for name, value in given.items() if name not in rules}


def check(function: Callable[..., Any], given: Mapping[str, Any]) -> None:
    """Runs `sift`, and refuses any argument with no rule. RecSDK would ignore a misspelt one."""
    call = function.__name__
    for name, value in sift(call, given).items():
        known = [*inspect.signature(function).parameters, *RULES[call]]
        close = difflib.get_close_matches(name, known, n=1)
        way_out = f"Did you mean `{close[0]}`?" if close else "Leave it out."
        raise TypeError(f"mxrec.{call} has no argument {name}={value!r}. {way_out}")


_THRESHOLDS = "access_threshold", "eviction_threshold", "faae_coefficient"


def thresholds(access: Any, eviction: Any, coefficient: Any) -> Thresholds:
    """Converts RecSDK's thresholds, where -1 means none and a coefficient may come without one."""
    limits = [None if arguments.is_integer(x) and x == -1 else x for x in (access, eviction)]
    values = *limits, 1 if coefficient is None else coefficient
    return Thresholds.of(dict(zip(_THRESHOLDS, values, strict=True)))


def thresholds_in(config: Any) -> Thresholds:
    config = {} if config is None else config
    if not isinstance(config, Mapping) or not set(config) <= set(_THRESHOLDS):
        error = ValueError if isinstance(config, Mapping) else TypeError
        raise error(
            f"`access_and_evict_config` must be None, or a dict with any of {_THRESHOLDS}. "
            f"Received: access_and_evict_config={config!r}"
        )
    return thresholds(*map(config.get, _THRESHOLDS))


def joined_thresholds(
    own: Thresholds, theirs: Thresholds, source: str, table_name: str
) -> Thresholds:
    """Returns a table's thresholds, with those that it lacks taken from a lookup's `source`."""
    if theirs.access_threshold is None and theirs.faae_coefficient != 1:
        # A coefficient alone applies to the table's access threshold, and is ignored without one.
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
