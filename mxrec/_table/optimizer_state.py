"""Gives a table the rule of the optimizer that it follows, or state that was trained elsewhere."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mxrec._bags.ids import as_keys, as_tensor
from mxrec._base import arguments
from mxrec._config import optimizer_spec
from mxrec._table import table_state
from mxrec._table.core import TableCore
from mxrec._tf.library import ops

# These rules correct their moments by the number of steps taken.
_COUNTING_RULES = "adam", "amsgrad", "adamax", "nadam"
# A table follows this when no Keras optimizer takes the step. These are Keras's defaults for Adam.
_DEFAULT_RULE = "adam", {"beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-7, "weight_decay": 0.0}
_DEFAULT_ID = 0

# Python reuses the `id` of an optimizer that it has freed, and a table must tell the two apart.
_ids: "weakref.WeakKeyDictionary[keras.optimizers.Optimizer, int]" = weakref.WeakKeyDictionary()
_unused_ids = itertools.count(_DEFAULT_ID + 1)


def follow(tables: Sequence[TableCore], optimizer: keras.optimizers.Optimizer | None) -> None:
    """Gives the tables the optimizer's rule and settings. Call it before each step.

    See Table::Follow in cc/core/table/table.h.
    """
    steps: Any = np.zeros(0, np.int64)
    (rule, settings), leader = _DEFAULT_RULE, _DEFAULT_ID
    if optimizer is not None:
        rule, settings = optimizer_spec.rule_to_follow(optimizer, tables[0].name)
        leader = _ids.setdefault(optimizer, next(_unused_ids))
        steps = tf.cast(tf.convert_to_tensor(optimizer.iterations), tf.int64)
    # A setting that is a variable is read at each step, as it is for dense weights.
    values = [
        tf.cast(value, tf.float64) if _is_tensor(value) else np.float64(value)
        for value in settings.values()
    ]
    with tf.device("CPU"):
        ops.mxrec_table_follow(
            [table.handle for table in tables],
            values,
            leader,
            steps,
            optimizer=rule,
            hyperparameter_names=list(settings),
        )


def _is_tensor(value: Any) -> bool:
    return tf.is_tensor(value) or isinstance(value, keras.Variable)


def assign_with_state(
    table: TableCore,
    ids: tf.Tensor,
    values: tf.Tensor,
    strings: list[tf.Tensor],
    slots: Any,
    optimizer: Any,
    steps: int | None,
) -> None:
    """Does the work of `Table.assign` with optimizer state. Bad input changes nothing."""
    if not tf.executing_eagerly():
        raise RuntimeError(
            f"Table '{table.name}' takes `optimizer_state` outside tf.function only."
        )
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    rule, steps = _rule_and_steps(table, optimizer, steps)
    state = _joined(table, rule, _state_width(table, optimizer), ids, slots)
    table.assign(as_keys(ids), values, *strings)
    if optimizer is not None:
        follow([table], optimizer)
    rows = tf.reshape(values, [-1, table.config.dim])
    keys, rows, state = table.to_owners("assign", as_keys(ids), rows, state)
    # The padding has no row, and neither has a key that a full table has evicted again.
    has_row = ops.mxrec_table_contains(table.handle, keys)
    own = {"keys": keys[has_row], "values": rows[has_row], "optimizer_state": state[has_row]}
    table_state.set_rows(table, rule, steps, **own)


def _rule_and_steps(table: TableCore, optimizer: Any, steps: int | None) -> tuple[str, int]:
    spec, steps = table.config.optimizer, arguments.optional_integer("steps", steps, low=0)
    if not spec.follows:
        way_out = "Pass their number as `steps`."
        if optimizer is not None:
            raise ValueError(f"Table '{table.name}' has its own optimizer. Leave `optimizer` out.")
        rule, steps = spec.rule, int(table.stats().steps) if steps is None else steps
    else:
        way_out = "First call optimizer.iterations.assign() with their number."
        if optimizer is None or steps is not None:
            raise ValueError(
                f"Table '{table.name}' follows the model's optimizer, which also counts its steps. "
                "Compile the model, pass optimizer=model.optimizer, and leave `steps` out."
            )
        rule = optimizer_spec.rule_to_follow(optimizer, table.name)[0]
        steps = int(tf.convert_to_tensor(optimizer.iterations))
    if rule in _COUNTING_RULES and not steps:
        raise ValueError(
            f"The moments of table '{table.name}' mean nothing without the steps that led to them. "
            + way_out
        )
    return rule, steps


def _state_width(table: TableCore, optimizer: Any) -> int:
    """An empty table shows how many floats the rule keeps for a row."""
    empty = table.stage(rows_only=False, for_deltas=True)
    if optimizer is not None:
        follow([empty], optimizer)
    return table_state.piece_at(empty, 0, 1)[0]["optimizer_state"].shape[1]


def _joined(table: TableCore, rule: str, width: int, ids: tf.Tensor, slots: Any) -> tf.Tensor:
    """Returns the slots side by side, as a row keeps them."""
    shape = (*ids.shape, 1 if rule == "rowwise_adagrad" else table.config.dim)
    count = width // shape[-1]
    is_list = isinstance(slots, list | tuple)
    parts = [tf.cast(as_tensor(x, tf.float32), tf.float32) for x in slots] if is_list else []
    if not is_list or [tuple(part.shape) for part in parts] != [shape] * count:
        given = [tuple(part.shape) for part in parts] if is_list else type(slots).__name__
        raise ValueError(
            f"Table '{table.name}' trains by {rule}, so `optimizer_state` must be a list of "
            f"{count} array(s) of shape {shape}. Received: {given}"
        )
    state = tf.concat([tf.zeros((*ids.shape, 0)), *parts], -1)
    if not tf.reduce_all(tf.math.is_finite(state)):
        raise ValueError(f"The `optimizer_state` for table '{table.name}' is not finite.")
    return tf.reshape(state, [ids.shape.num_elements(), state.shape[-1]])
