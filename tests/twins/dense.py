"""The twin's stand-in for a table: an ordinary weight, plain ops and Keras's own optimizers."""

import dataclasses

import keras
import numpy as np
import tensorflow as tf

from . import programs, rules


@keras.saving.register_keras_serializable("twins")
class Matrix(keras.layers.Layer):
    """A row for each of `keys`. Its rule's state is among its weights, and travels as a table's."""

    def __init__(self, table, keys, dim, **arguments):
        super().__init__(**arguments)
        self.table = programs.table_from_dict(table)
        self.keys, self.dim = tuple(keys), dim
        initial = keras.initializers.Constant(self.table.initial)
        self.rows = self.add_weight((len(keys), dim), initial, name="rows")
        self.has_row = self.add_weight((len(keys), 1), "zeros", trainable=False, name="has_row")
        self.rows.step = self._make_step()
        self.supports_masking = self.table.combiner is None
        self.built = True

    def _make_step(self):
        rule, schedule = self.table.rule, rules.learning_rate(self.table.rule)
        with keras.name_scope(self.name):
            optimizer = rules.make(dataclasses.replace(rule, schedule=False), name="rule")
            if self.table.no_decay:
                optimizer.exclude_from_weight_decay([self.rows])
            optimizer.build([self.rows])
        # Not in a list, where tf.train.Checkpoint would miss them.
        for number, variable in enumerate(optimizer.variables):
            setattr(self, f"rule_state_{number}", variable)

        def step(gradient, accumulation=1):
            if rule.schedule:
                # Keras reads a schedule at the last micro-step of an accumulation.
                optimizer.learning_rate = schedule((optimizer.iterations + 1) * accumulation - 1)
            optimizer.apply([gradient], [self.rows])
            touched = np.any(gradient, axis=1, keepdims=True)
            self.has_row.assign(np.maximum(self.has_row.numpy(), touched))

        return step

    def assign(self, keys, values):
        rows, has_row = self.rows.numpy(), self.has_row.numpy()
        places = [self.keys.index(key) for key in keys]
        rows[places], has_row[places] = values, 1
        self.rows.assign(rows)
        self.has_row.assign(has_row)

    def served_rows(self):
        return tf.where(self.has_row.value > 0, self.rows.value, self.table.default)

    def call(self, ids, training=None):
        # Keras builds a model that it loads by calling it on floats.
        if isinstance(self.keys[0], str):
            ids, keys = ids if ids.dtype == tf.string else tf.as_string(ids), tf.constant(self.keys)
        else:
            ids, keys = tf.cast(ids, tf.int64), tf.constant(self.keys, tf.int64)
        # Padding is none of the keys, so it reads zeros.
        one_hot = tf.cast(ids[..., None] == keys, tf.float32)
        # The twin is served with training=False, so any other call is one whose gradient is taken.
        trains = self.trainable and training is not False
        rows = self.rows.value if trains else self.served_rows()
        vectors, present = tf.matmul(one_hot, rows), tf.reduce_sum(one_hot, -1, keepdims=True)
        if self.table.combiner is None:
            return vectors
        if self.table.combiner == "max":
            return tf.reduce_max(tf.where(present > 0, vectors, -np.inf), 1)
        power = {"sum": 0.0, "sqrtn": 0.5, "mean": 1.0}[self.table.combiner]
        return tf.reduce_sum(vectors, 1) / tf.reduce_sum(present, 1) ** power

    def compute_output_spec(self, ids, training=None):
        return keras.KerasTensor((*ids.shape[: 1 if self.table.combiner else 2], self.dim))

    def compute_mask(self, ids, previous_mask=None):
        masks = self.table.padding and self.table.combiner is None
        return keras.ops.not_equal(ids, programs.PADDING) if masks else None

    def get_config(self):
        table = dataclasses.asdict(self.table)
        return {**super().get_config(), "table": table, "keys": self.keys, "dim": self.dim}


def is_matrix(variable):
    return hasattr(variable, "step")


class OwnRules:
    """Mixed into an optimizer, it leaves each matrix's update to that matrix's rule.

    Keras still unscales and accumulates the matrix's gradient, as it does any other.
    """

    def build(self, variables):
        if not self.built:
            matrices = [variable for variable in variables if is_matrix(variable)]
            steps = {id(matrix.value): matrix.step for matrix in matrices}
            self.step_of = lambda variable: steps.get(id(variable))
            self.exclude_from_weight_decay(matrices)
        super().build(variables)

    def update_step(self, gradient, variable, learning_rate):
        if step := self.step_of(variable):
            step(gradient, self.gradient_accumulation_steps or 1)
        else:
            super().update_step(gradient, variable, learning_rate)

    def apply(self, grads, trainable_variables=None):
        self.unclipped = tuple(map(is_matrix, trainable_variables or self._trainable_variables))
        super().apply(grads, trainable_variables)

    def _clip_gradients(self, grads):
        pairs = list(zip(grads, self.unclipped, strict=True))
        clipped = iter(super()._clip_gradients([grad for grad, skip in pairs if not skip]))
        return [grad if skip else next(clipped) for grad, skip in pairs]


def apply_matrix_gradients(pairs, loss_scale=1.0):
    """The twin of `mxrec.apply_table_gradients`."""
    others = []
    for gradient, variable in pairs:
        if is_matrix(variable):
            variable.step(gradient / loss_scale)
        else:
            others.append((gradient, variable))
    return others
