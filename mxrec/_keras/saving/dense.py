"""A checkpoint's file of dense variables, the optimizer's variables, and vocabularies."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mxrec._checkpoint import blocks, files
from mxrec._checkpoint.directory import DENSE, Checkpoint
from mxrec._checkpoint.manifest import SavedVariable
from mxrec._keras.anchor import Anchor, dense_variables
from mxrec._keras.matching import vocabularies
from mxrec._keras.matching.naming import Names
from mxrec._table.core import TableCore
from mxrec._tf import keras_internals


def optimizer_of(model: keras.Layer) -> Any:
    return getattr(model, "optimizer", None)


def build_optimizer(model: keras.Layer) -> None:
    if not model.optimizer.built:
        with getattr(model, "distribute_strategy", tf.distribute.get_strategy()).scope():
            model.optimizer.build(model.trainable_variables)


def optimizer_variables(
    model: keras.Layer, tables: Sequence[TableCore]
) -> list[tuple[SavedVariable, Any]]:
    """Returns each of the optimizer's variables, with its description for the manifest.

    A slot names its owner by an index into the model's dense variables followed by `tables`.
    """
    parts = [*dense_variables(model.variables), *tables]
    numbers = {id(part): number for number, part in enumerate(parts)}
    owners, named = keras_internals.slot_owners(model.optimizer), []
    for slot in model.optimizer.variables:
        owner: Any = owners.get(id(slot))
        number = numbers.get(id(owner.table if isinstance(owner, Anchor) else owner))
        if number is None and isinstance(owner, Anchor):
            continue  # The table is not saved, so its accumulated tickets would be of no use.
        # Keras starts a slot's name with its variable's path, which differs between builds.
        prefix = "" if number is None else owner.path.replace("/", "_") + "_"
        name = re.sub(r"_\d+(?![^\W_])", "", slot.name.removeprefix(prefix))
        named.append((SavedVariable(name, number, {}), slot))
    return named


def kind_of(optimizer: Iterable[SavedVariable]) -> set[tuple[str, bool]]:
    """Returns a value that is equal for two optimizers if each can take the other's variables."""
    return {(each.name, each.slot_of is None) for each in optimizer}


def is_finite(model: keras.Layer) -> bool:
    """Returns whether the dense weights and the optimizer's variables are finite.

    Tables keep themselves finite.
    """
    slots = getattr(optimizer_of(model), "variables", [])
    strict = {id(variable) for variable in (*model.trainable_variables, *slots)}
    for variable in (*dense_variables(model.variables), *slots):
        is_float = keras.backend.is_float_dtype(variable.dtype)
        if is_float and has_diverged(variable.numpy(), is_trained=id(variable) in strict):
            return False
    return True


def has_diverged(value: np.ndarray, is_trained: bool) -> bool:
    """A weight that is not trained is checked only for NaN: it may be a mask of infinities."""
    return bool((~np.isfinite(value) if is_trained else np.isnan(value)).any())


class Snapshot:
    """What the file is to hold, as it is now."""

    def __init__(
        self, model: keras.Layer, names: Names, optimizer: list[tuple[SavedVariable, Any]]
    ) -> None:
        own = [(SavedVariable(part.name, None, part.clues), v) for v, part in names.variables()]
        lookups = vocabularies.describe(model, names)
        self._values = collections.deque(_value_now(value) for _, value in own + optimizer)
        self._values += (np.frombuffer(text, np.uint8) for _, text in lookups)
        self._fields = {
            "model_variables": len(own),
            "variables": [saved for saved, _ in own + optimizer],
            "vocabularies": [saved for saved, _ in lookups],
        }

    def write(self, folder: str) -> dict[str, Any]:
        """Lets go of each value as it is written. Returns the manifest's fields for the file."""
        values = (self._values.popleft() for _ in range(len(self._values)))
        contents = ({"value": keras.ops.convert_to_numpy(value)} for value in values)
        return self._fields | {"dense": blocks.write(folder, DENSE, contents)}


def _value_now(value: Any) -> Any:
    """TensorFlow copies a variable in host memory only if it is updated while this is held."""
    if isinstance(value, np.ndarray):
        return value
    with tf.device("CPU"):
        return tf.identity(tf.convert_to_tensor(value))


@dataclasses.dataclass(frozen=True)
class Values:
    model: list[np.ndarray]
    optimizer: list[np.ndarray]
    vocabularies: list[np.ndarray]


def read(checkpoint: Checkpoint) -> Values:
    described = checkpoint.manifest
    values = [block.get("value") for block in blocks.read(checkpoint.folder, described.dense)]
    count, end = described.model_variables, len(values) - len(described.vocabularies)
    found = [value for value in values if value is not None]
    if len(found) != len(values) or end < count or len(described.variables) not in (0, end):
        raise files.damaged(f"{checkpoint.folder}/{DENSE}", "does not hold what its manifest lists")
    return Values(found[:count], found[count:end], found[end:])
