"""The variable that stands for a table among a model's weights.

Whatever copies an anchor either takes the table along or is noticed: by `Anchor.assign` or, if it
goes past that, by the table's next op (see cc/ops/anchor_watch.h).
"""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf

from mxrec._base import stack
from mxrec._keras.table_weights import (
    HOW_TO_COPY,
    TICKET_SIZE,
    TableWeights,
    refuse_index,
    refuse_plain,
)
from mxrec._table.table import Table
from mxrec._tf import keras_internals, tf_internals
from mxrec._tf.autograph import do_not_convert
from mxrec._tf.library import ops

# The modules of Keras that write each weight as one plain array, with what they write.
_PLAIN_WRITERS = {
    "keras.src.legacy.saving.legacy_h5_format": "A legacy .h5 file",
    "keras.src.callbacks.orbax_checkpoint": "An Orbax checkpoint",
}


class Anchor(keras.Variable):
    """A vector that stays zero, and whose gradients are tickets (see cc/core/training/ledger.h).

    `stepping.step` takes them from an optimizer. `overwrite_with_gradient` keeps Keras from making
    slots for an anchor, and a loss scale from dividing its tickets.
    """

    def __init__(self, table: Table, trainable: bool) -> None:
        super().__init__(
            "zeros", (TICKET_SIZE,), "float32", trainable=trainable, autocast=False, name="anchor"
        )
        self.overwrite_with_gradient = True
        self._table = self._value._mxrec_table = table
        ops.mxrec_table_watch_anchor(table.resource_handle, self._value.handle)

    def _initialize(self, value: Any) -> None:
        # TensorFlow keeps an eager kernel for ever for each name that a variable has had.
        with tf.name_scope(""), tf_internals.unreplicated():
            super()._initialize(value)

    @property
    def value(self) -> Any:
        """Where an optimizer places a slot beside it, a variable of the strategy in force."""
        if tf.distribute.has_strategy() and keras_internals.places_slot(stack.caller()):
            with tf.init_scope():
                return tf.Variable(0.0, trainable=False)
        return super().value

    @property
    def shape(self) -> Any:
        """Where Keras counts parameters, that of the table's rows so far."""
        if not keras_internals.counts_parameters(stack.caller()):
            return super().shape
        with tf.init_scope():
            return int(self._table.size()), self._table._config.dim

    @property
    def dtype(self) -> Any:
        """Where Keras counts the bytes of parameters, that of the table's rows."""
        is_counted = keras_internals.counts_parameters(stack.caller())
        return self._table._config.row_dtype if is_counted else super().dtype

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> tf.Tensor:
        """Where Keras draws weights for TensorBoard, a sample of the table's rows."""
        if (drawing := keras_internals.tensorboard_drawing()) is None:
            self._refuse_under_tape()
            return super().__tf_tensor__(dtype, name)
        rows = self._table.sample()[1]
        # An image cannot be empty.
        return tf.zeros((1, 2)) if drawing == "image" and not len(rows) else rows

    def _refuse_under_tape(self) -> None:
        if self.trainable and tf_internals.is_any_tape_recording():
            raise ValueError(
                f"The variable of table '{self._table._config.name}' only stands for its rows, so "
                "a penalty on it would reach none. Leave it out, and give the layer an "
                "embeddings_regularizer."
            )

    def __getitem__(self, _place: Any) -> NoReturn:
        refuse_index(self._table._config.name)

    # Keras's operators read `value` directly. These are the ones that a penalty starts with.

    def __abs__(self) -> Any:
        return tf.abs(self.__tf_tensor__())

    def __mul__(self, other: Any) -> Any:
        return keras.ops.multiply(self.__tf_tensor__(), other)

    __rmul__ = __mul__

    def __pow__(self, other: Any) -> Any:
        return keras.ops.power(self.__tf_tensor__(), other)

    def numpy(self) -> np.ndarray:
        """What `get_weights` returns. It carries a copy of the table, for `set_weights`."""
        self._refuse_plain_writers()
        table = self._table
        return TableWeights.of(table._snapshot(), table._shard(), table._config.name)

    def __array__(self, *arguments: Any, **keywords: Any) -> np.ndarray:
        self._refuse_plain_writers()
        if self._table._config.is_save:
            refuse_plain("An array made of the anchor", self._table._config.name)
        return super().__array__(*arguments, **keywords)

    def _refuse_plain_writers(self) -> None:
        config = self._table._config
        for module in map(stack.module_of, stack.frames()):
            if module in _PLAIN_WRITERS and config.is_save:
                refuse_plain(_PLAIN_WRITERS[module], config.name)

    @do_not_convert
    def _set(self, value: Any, with_optimizer: bool = False) -> None:
        """Setting a dense weight leaves its slots alone, and so by default does this."""
        table, name = self._table, self._table._config.name
        if keras_internals.stateless_scope() is not None:
            raise ValueError(f"Table '{name}' cannot be set in a StatelessScope. Set it outside.")
        if (source := table_of(value)) is not None:
            if source is not table:
                self._load(source._snapshot(), source._shard(), with_optimizer)
        elif isinstance(value, TableWeights) and value.is_intact():
            self._load(value.state or {}, value.shard, with_optimizer)
        elif table._config.is_save or not tf.executing_eagerly() or np.any(value):
            raise ValueError(
                f"The anchor of table '{name}' only stands for its rows, and cannot be set to a "
                "value. Train it with a Keras 3 optimizer, or with mxrec.apply_table_gradients. "
                + HOW_TO_COPY
            )

    def assign(self, value: Any) -> Any:
        self._set(value)
        return self.value

    def _load(self, state: Mapping[str, Any], shard: tuple[int, int], with_optimizer: bool) -> None:
        table = self._table
        if shard not in ((0, 1), table._shard()):
            raise ValueError(
                f"These weights hold only one rank's share of table '{table._config.name}'. "
                "Move a sharded table with save_checkpoint and restore_checkpoint."
            )
        keeps_state = table._config.optimizer.follows and not with_optimizer
        table._restore(state, is_own=shard == table._shard(), keeps_state=keeps_state)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("regularizer", "constraint") and value is not None:
            raise ValueError(
                f"A {name} on the anchor of table '{self._table._config.name}' would reach no row. "
                f"Leave this variable out, and give the layer an embeddings_{name}."
            )
        super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Anchor":
        with keras_internals.creating_state():
            copied = Anchor(copy.deepcopy(self._table, memo), self.trainable)
        copied._path = self._path
        return copied

    # The rest makes tf.train.Checkpoint and Keras's export find the table wherever they find this.

    def _trackable_children(self, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        children = super()._trackable_children(*arguments, **keywords)
        # A loaded SavedModel restores no child of a variable, so it must reach the table otherwise.
        return children if tf_internals.is_exporting() else {**children, self._edge(): self._table}

    def _edge(self) -> str:
        """Optimizers and models list their parts by position. This tells the tables apart."""
        labels = self._table._labels
        return f"table {min(labels['name'] or labels['features'], default='')}"

    def _lookup_dependency(self, name: str, *_: Any, **__: Any) -> Any:
        return self._trackable_children().get(name)

    @do_not_convert
    def _restore_from_tensors(self, restored_tensors: Mapping[str, Any]) -> Any:
        restore = tf_internals.current_restore()
        if restore and self._edge() != "table " and restore.is_misplaced(self._edge(), self._table):
            raise ValueError(
                f"The checkpoint holds table '{self._table._config.name}' in another place, and "
                "has been restored in part. tf.train.Checkpoint matches a model's layers by order: "
                "build it in the order in which it was saved, or use mxrec.save_checkpoint, which "
                "matches them by name."
            )
        if not self._table._config.is_save or (restore and restore.has_values_for(self._table)):
            return None
        # The table's next op reports this write, unless it is one that loads the rows.
        return super()._restore_from_tensors(restored_tensors)


def table_of(variable: Any) -> Table | None:
    """The table of an anchor, or of the tf.Variable behind one."""
    if isinstance(variable, Anchor):
        return variable._table
    return getattr(variable, "_mxrec_table", None)


def tables_of(model: keras.Layer) -> list[Table]:
    """Each table of a model or layer once, in the order of its variables."""
    return [variable._table for variable in model.variables if isinstance(variable, Anchor)]


def dense_variables(variables: Iterable[Any]) -> list[Any]:
    return [variable for variable in variables if not isinstance(variable, Anchor)]
