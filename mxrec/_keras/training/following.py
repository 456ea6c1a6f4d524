"""Gives tables that have no optimizer of their own the rule of the one that steps them."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mxrec._config import optimizer_spec
from mxrec._table.core import TableCore
from mxrec._tf.library import ops

# What steps such a table where no Keras optimizer does: Adam, with Keras's defaults.
DEFAULT_RATE = 0.001
_DEFAULT_RULE = "adam", {"beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-7, "weight_decay": 0.0}
_DEFAULT_ID = 0

# Python reuses the `id` of an optimizer that it has freed, and a table must tell the two apart.
_ids: "weakref.WeakKeyDictionary[keras.optimizers.Optimizer, int]" = weakref.WeakKeyDictionary()
_unused_ids = itertools.count(_DEFAULT_ID + 1)


def follow(tables: Sequence[TableCore], optimizer: keras.optimizers.Optimizer | None) -> None:
    """Call it before each step. See Table::Follow in cc/core/table/table.h."""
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
