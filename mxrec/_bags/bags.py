"""The one form in which the ops take ids."""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import tensorflow as tf

AnyTensor: TypeAlias = tf.Tensor | tf.RaggedTensor | tf.SparseTensor


@dataclasses.dataclass(frozen=True)
class Bags:
    """Ids, and how they divide into bags. `layout` is described in cc/ops/bag_call.h."""

    ids: tf.Tensor
    layout: str
    offsets: tf.Tensor | None = None
    weights: tf.Tensor | None = None
    # Gives an op's output the structure of the ids that the caller passed, unless it has it.
    reshape: Callable[[tf.Tensor], AnyTensor] | None = None
    # Turns a value for each sample, [samples], into one for each of `ids`.
    per_id: Callable[[tf.Tensor], tf.Tensor] | None = None

    def restructure(self, output: tf.Tensor) -> AnyTensor:
        return output if self.reshape is None else self.reshape(output)
