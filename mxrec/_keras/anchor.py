"""The variable that stands for a table among a model's weights.

Code that copies an anchor either copies the table too, or gets an error. `Anchor.assign` raises it
or, if the code bypasses that method, the table's next op does (see cc/ops/anchor_watch.h).
"""

import types
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf

from mxrec._keras.table_weights import (
    HOW_TO_COPY,
    TICKET_SIZE,
    TableWeights,
    refuse_index,
    refuse_plain,
)
from mxrec._table import table_state
from mxrec._table.core import TableCore
from mxrec._table.table import Table
from mxrec._tf import keras_internals, tf_internals
from mxrec._tf.autograph import do_not_convert
from mxrec._tf.library import ops


class Anchor(keras.Variable):
    """A vector that stays zero, and whose gradients are tickets (see cc/core/training/ticket.h).

    `stepping.step` takes the tickets out of an optimizer's `apply`. `overwrite_with_gradient` keeps
    Keras from creating slots for an anchor, and a loss scale from dividing its tickets.
    """

    def __init__(self, table: TableCore, trainable: bool) -> None:
        super().__init__(
            "zeros", (TICKET_SIZE,), "float32", trainable=trainable, autocast=False, name="anchor"
        )
        self.overwrite_with_gradient = True
        self.table = self._value._mxrec_table = table
        self.public = Table(table, weakref.ref(self))  # what users and tf.train.Checkpoint see
        ops.mxrec_table_watch_anchor(table.handle, self._value.handle)

    def _initialize(self, value: Any) -> None:
        # TensorFlow keeps an eager kernel for ever for each name that a variable has had.
        with tf.name_scope(""), tf_internals.unreplicated():
            super()._initialize(value)

    def matrix_spec(self) -> Any:
        """Returns the shape and the type of a matrix of the table's rows so far."""
        with tf.init_scope():
            shape = int(self.table.stats().keys), self.table.config.dim
        return types.SimpleNamespace(shape=shape, dtype=self.table.config.storage.row_dtype)

    def sample(self) -> keras.Variable:
        """Returns a variable of this name that holds some of the table's rows."""
        variable = keras.Variable(self.public.sample()[1], name=self.name)
        variable._path = self.path
        return variable

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> tf.Tensor:
        if self.trainable and tf_internals.is_any_tape_recording():
            raise ValueError(
                f"The variable of table '{self.table.name}' only stands for its rows, so a penalty "
                "on it would reach none. Leave it out, and give the layer an "
                "embeddings_regularizer."
            )
        return super().__tf_tensor__(dtype, name)

    def __getitem__(self, _place: Any) -> NoReturn:
        refuse_index(self.table.name)

    # Keras's operators read `value` directly, which skips the check in `__tf_tensor__`. A penalty
    # on a weight starts with one of these operators, so they go through that check.

    def __abs__(self) -> Any:
        return tf.abs(self.__tf_tensor__())

    def __mul__(self, other: Any) -> Any:
        return keras.ops.multiply(self.__tf_tensor__(), other)

    __rmul__ = __mul__

    def __pow__(self, other: Any) -> Any:
        return keras.ops.power(self.__tf_tensor__(), other)

    def numpy(self) -> np.ndarray:
        """Returns the array that `get_weights` gives. It carries the table, for `set_weights`."""
        table = self.table
        weights = TableWeights.of(table_state.save(table), table.shard(), table.name)
        weights.erased = table.erased
        return weights

    def __array__(self, *arguments: Any, **keywords: Any) -> np.ndarray:
        if self.table.config.is_save:
            refuse_plain("An array made of the anchor", self.table.name)
        return super().__array__(*arguments, **keywords)

    @do_not_convert
    def set(self, value: Any, with_optimizer: bool = False) -> None:
        """Copies another anchor's table, or one from `get_weights`, into this table.

        Setting a dense weight leaves its slots alone, so by default a table that follows the
        model's optimizer keeps its optimizer state too.
        """
        table, name = self.table, self.table.name
        if keras_internals.stateless_scope() is not None:
            raise ValueError(f"Table '{name}' cannot be set in a StatelessScope. Set it outside.")
        if (source := table_of(value)) is not None:
            if source is not table:
                self._load(table_state.save(source), source.shard(), with_optimizer)
                table.erased = source.erased
        elif isinstance(value, TableWeights) and value.is_intact():
            self._load(value.state or {}, value.shard, with_optimizer)
            table.erased = value.erased
        elif table.config.is_save or not tf.executing_eagerly() or np.any(value):
            raise ValueError(
                f"The anchor of table '{name}' only stands for its rows, and cannot be set to a "
                "value. Train it with a Keras 3 optimizer, or with mxrec.apply_table_gradients. "
                + HOW_TO_COPY
            )

    def assign(self, value: Any) -> Any:
        self.set(value)
        return self.value

    def _load(self, state: Mapping[str, Any], shard: tuple[int, int], with_optimizer: bool) -> None:
        table = self.table
        if shard not in ((0, 1), table.shard()):
            raise ValueError(
                f"These weights hold only one rank's share of table '{table.name}'. "
                "Move a sharded table with save_checkpoint and restore_checkpoint."
            )
        keeps_state = table.config.optimizer.follows and not with_optimizer
        table.restore(state, is_own=shard == table.shard(), keeps_state=keeps_state)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("regularizer", "constraint") and value is not None:
            raise ValueError(
                f"A {name} on the anchor of table '{self.table.name}' would reach no row. "
                f"Leave this variable out, and give the layer an embeddings_{name}."
            )
        super().__setattr__(name, value)

    def __reduce__(self) -> NoReturn:
        self.public.__reduce__()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Anchor":
        with keras_internals.creating_state():
            copied = Anchor(self.table.copy(self.table.config), self.trainable)
        copied._path = self._path
        return copied

    # The methods below let tf.train.Checkpoint and Keras's export reach the table from its anchor.

    def _trackable_children(self, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        children = super()._trackable_children(*arguments, **keywords)
        # A loaded SavedModel restores no child of a variable, so it must reach the table otherwise.
        return children if tf_internals.is_exporting() else {**children, self._edge(): self.public}

    def _edge(self) -> str:
        """Returns the name of the checkpoint edge from this anchor to its table.

        Optimizers and models list their parts by position, so only this name tells tables apart.
        """
        labels = self.table.labels
        return f"table {min(labels['name'] or labels['features'], default='')}"

    def _lookup_dependency(self, name: str, *_: Any, **__: Any) -> Any:
        return self._trackable_children().get(name)

    @do_not_convert
    def _restore_from_tensors(self, restored_tensors: Mapping[str, Any]) -> Any:
        if self._edge() != "table " and tf_internals.is_misplaced(self._edge(), self.public):
            raise ValueError(
                f"The checkpoint holds table '{self.table.name}' in another place, and "
                "has been restored in part. tf.train.Checkpoint matches a model's layers by order: "
                "build it in the order in which it was saved, or use mxrec.save_checkpoint, which "
                "matches them by name."
            )
        if not self.table.config.is_save or tf_internals.is_being_restored(self.public):
            return None
        # This writes to the anchor. The table's next op then raises, unless it loads the rows.
        return super()._restore_from_tensors(restored_tensors)


def table_of(variable: Any) -> TableCore | None:
    """Returns the table of an anchor or of the tf.Variable behind one, and otherwise None."""
    if isinstance(variable, Anchor):
        return variable.table
    return getattr(variable, "_mxrec_table", None)


def tables_of(model: keras.Layer) -> list[TableCore]:
    """Returns each table of a model or layer once, in the order of its variables."""
    return [variable.table for variable in model.variables if isinstance(variable, Anchor)]


def dense_variables(variables: Iterable[Any]) -> list[Any]:
    return [variable for variable in variables if not isinstance(variable, Anchor)]
