"""One set of ids to look up, with its table and all that the lookup is told."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from mxrec._bags.bags import Bags
from mxrec._table.resource import TableResource


@dataclasses.dataclass(frozen=True)
class Feature:
    table: TableResource
    bags: Bags
    combiner: str | None = None
    anchor: Any = None  # the variable or value that takes the table's gradient, if it has one
    times: tuple[tf.Tensor, tf.Tensor] | None = None
    send_count: int = 0
    dtype: Any = tf.float32
    default_value: Any = None  # in place of the table's

    def default_row(self) -> Any:
        config = self.table._config
        if self.default_value is None:
            return np.full(config.dim, config.default_value, np.float32)
        return tf.broadcast_to(tf.cast(self.default_value, tf.float32), [config.dim])


def default_rows(features: Sequence[Feature]) -> Any:
    rows = [feature.default_row() for feature in features]
    return tf.concat(rows, 0) if any(map(tf.is_tensor, rows)) else np.concatenate(rows)
