"""The variable that stands for a table among a model's weights."""

from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mxrec import _stepping, _table_state
from mxrec._table import Table

TICKET_SIZE = 4096  # Ledger::kTicketSize


class Anchor(keras.Variable):
    """A vector that stays zero, and whose gradients are tickets (see cc/core/ledger.h).

    Keras hands an `overwrite_with_gradient` variable its gradient through `assign`, once a step.
    Here that call updates the table.
    """

    def __init__(self, table: Table, trainable: bool) -> None:
        super().__init__(
            "zeros", (TICKET_SIZE,), "float32", trainable=trainable, autocast=False, name="anchor"
        )
        self.overwrite_with_gradient = True
        self._table = table

    def numpy(self) -> np.ndarray:
        """What `get_weights` returns. It carries a copy of the table, for `set_weights`."""
        return TableWeights.of(self._table._snapshot(), self._table._shard())

    def assign(self, value: Any) -> Any:
        table = self._table
        if step := _stepping.current_step(table._config.name):
            step.add(self, table, tf.convert_to_tensor(value, tf.float32))
        elif isinstance(value, Anchor):
            self.assign(value.numpy())
        elif isinstance(value, TableWeights) and value.state is not None:
            if value.shard not in ((0, 1), table._shard()):
                raise ValueError(
                    f"These weights hold only one rank's share of table '{table._config.name}'. "
                    "Move a sharded table with save_checkpoint and restore_checkpoint."
                )
            # As for dense weights, the learning rate is not part of what is set.
            state = value.state | {"learning_rate": _table_state.NO_RATE}
            select = dict if value.shard == table._shard() else table._own_part
            _table_state.restore(table.resource_handle, table._config, state, select)
        elif not tf.executing_eagerly() or np.any(value):
            raise ValueError(
                f"The anchor of table '{table._config.name}' only stands for its rows, and cannot "
                "be set to a value. Train it with a Keras 3 optimizer. To copy a table, pass the "
                "unchanged result of get_weights() to set_weights(), or use save_weights()."
            )
        return self.value


def tables_of(model: keras.Layer) -> list[Table]:
    """Each table of a model or layer once, in the order of its variables."""
    return [variable._table for variable in model.variables if isinstance(variable, Anchor)]


def dense_variables(variables: Iterable[Any]) -> list[Any]:
    return [variable for variable in variables if not isinstance(variable, Anchor)]


class TableWeights(np.ndarray):
    """An array of the anchor's shape, with a table's state attached.

    Its first entry is the number of keys. So an array computed from it, which has lost the state,
    is refused by `Anchor.assign` and never passes for an empty table.
    """

    state: dict[str, Any] | None = None
    shard: tuple[int, int]  # which one, and of how many

    @classmethod
    def of(cls, state: dict[str, Any], shard: tuple[int, int]) -> "TableWeights":
        weights = np.zeros(TICKET_SIZE, np.float32).view(cls)
        weights[0] = len(state.get("keys", ()))
        weights.state, weights.shard = state, shard
        return weights

    def __reduce__(self) -> Any:
        if self.state is None:
            return np.asarray(self).__reduce__()
        return TableWeights.of, (self.state, self.shard)

    def __reduce_ex__(self, _protocol: Any) -> Any:
        return self.__reduce__()

    def copy(self, order: Any = "C") -> Any:
        copied = super().copy(order)
        vars(copied).update(vars(self))
        return copied

    def __deepcopy__(self, _memo: Any) -> Any:
        return self.copy()
