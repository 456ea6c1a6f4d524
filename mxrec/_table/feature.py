"""Looks features up in their tables. A feature is a set of ids, with all that its lookup needs."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from mxrec._bags import kernels
from mxrec._bags.ids import Bags, as_keys


@dataclasses.dataclass(frozen=True)
class Feature:
    table: Any  # a TableCore or, in an export, a FrozenTable
    bags: Bags
    combiner: str | None = None
    dtype: Any = tf.float32
    default_value: Any = None  # overrides the table's default value
    anchor: Any = None  # the variable or value that takes the table's gradient, if it has one
    times: tuple[tf.Tensor, tf.Tensor] | None = None
    send_count: int = 0

    def default_row(self) -> Any:
        config = self.table.config
        if self.default_value is None:
            return np.full(config.dim, config.default_value, np.float32)
        return tf.broadcast_to(tf.cast(self.default_value, tf.float32), [config.dim])


def look_up(features: Sequence[Feature], training: Any = False, join: bool = False) -> list[Any]:
    """Returns each feature's output or, with `join`, one output that has them all side by side.

    `training=None` means True if the lookup's gradient is taken.
    """
    keys = [as_keys(feature.bags.ids) for feature in features]
    for feature, own in zip(features, keys, strict=True):
        kernels.current.get().note_keys(feature.table, own)
    joined = join and all(feature.bags.reshape is None for feature in features)
    outputs = features[0].table.look_up(features, keys, training, joined)
    outputs = [
        feature.bags.restructure(tf.cast(output, features[0].dtype if join else feature.dtype))
        for feature, output in zip(features, outputs, strict=False)
    ]
    return [tf.concat(outputs, -1)] if join and len(outputs) > 1 else outputs
