"""The twin's stand-in for a table: an ordinary weight, plain ops and Keras's own optimizers."""

import contextlib
import dataclasses
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from . import programs, rules


@keras.saving.register_keras_serializable("twins")
class Matrix(keras.layers.Layer):
    """A row for each of `keys`. Its rule's state is among its weights, and travels as a table's.

    One that follows is an ordinary weight to the model's optimizer.
    """

    def __init__(self, table, keys, dim, **arguments):
        super().__init__(**arguments)
        self.table = programs.table_from_dict(table)
        self.keys, self.dim = tuple(keys), dim
        initial = keras.initializers.Constant(self.table.initial)
        self.rows = self.add_weight((len(keys), dim), initial, name="rows")
        self.has_row = self.add_weight((len(keys), 1), "zeros", trainable=False, name="has_row")
        self.rows.step = None if self.table.follows else self._make_step()
        self.rows.penalized, self.rows.finish = self._penalized, self._finish
        self.rows.clipping = self.table.clipping
        self.supports_masking = self.table.combiner is None
        self.built = True

    def _make_step(self):
        rule, schedule = self.table.rule, rules.learning_rate(self.table.rule)
        with keras.name_scope(self.name):
            own = (
                {self.table.clipping: rules.CLIP_LIMIT}
                if self.table.clipping in ("clipvalue", "clipnorm")
                else {}
            )
            optimizer = rules.make(dataclasses.replace(rule, schedule=False), name="rule", **own)
            if self.table.no_decay:
                optimizer.exclude_from_weight_decay([self.rows])
            optimizer.build([self.rows])
        # Not in a list, where tf.train.Checkpoint would miss them.
        for number, variable in enumerate(optimizer.variables):
            setattr(self, f"rule_state_{number}", variable)

        def step(gradient, model_rate, accumulation=1):
            if self.table.follows_rate:
                optimizer.learning_rate = rules.RATE_SCALE * model_rate
            elif rule.schedule:
                # Keras reads a schedule at the last micro-step of an accumulation.
                optimizer.learning_rate = schedule((optimizer.iterations + 1) * accumulation - 1)
            with _exact_roots() if rule.name == "ftrl" else contextlib.nullcontext():
                optimizer.apply([gradient], [self.rows])
            self._finish(gradient)

        return step

    def _finish(self, gradient):
        touched = np.any(gradient, axis=1, keepdims=True)
        self.has_row.assign(np.maximum(self.has_row.numpy(), touched))
        if constraint := rules.CONSTRAINTS[self.table.constraint]:
            decays = self.table.rule.name in programs.DECAYING_RULES and not self.table.no_decay
            changed = self.has_row.numpy() > 0 if decays else touched
            self.rows.assign(tf.where(changed, constraint(self.rows), self.rows))

    def _penalized(self, gradient):
        if not self.table.penalty:
            return gradient
        exists = np.maximum(self.has_row.numpy(), np.any(gradient, axis=1, keepdims=True))
        with tf.GradientTape() as tape:
            penalty = rules.PENALTY(self.rows.value * exists)
        return gradient + tape.gradient(penalty, self.rows.value)

    def assign(self, keys, values):
        rows, has_row = self.rows.numpy(), self.has_row.numpy()
        places = [self.keys.index(key) for key in keys]
        rows[places], has_row[places] = values, 1
        self.rows.assign(rows)
        self.has_row.assign(has_row)

    def served_rows(self):
        return tf.where(self.has_row.value > 0, self.rows.value, self.table.default)

    def call(self, ids, weights=None, training=None):
        output = self._looked_up(ids, weights, training)
        return tf.cast(tf.cast(output, tf.float16), tf.float32) if self.table.half else output

    def _looked_up(self, ids, weights, training):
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
        shares = present if weights is None else present * weights[..., None]
        divisors = {"sum": 1.0, "sqrtn": tf.norm(shares, axis=1), "mean": tf.reduce_sum(shares, 1)}
        return tf.reduce_sum(vectors * shares, 1) / divisors[self.table.combiner]

    def compute_output_spec(self, ids, weights=None, training=None):
        return keras.KerasTensor((*ids.shape[: 1 if self.table.combiner else 2], self.dim))

    def compute_mask(self, ids, previous_mask=None):
        masks = self.table.padding and self.table.combiner is None
        return keras.ops.not_equal(ids, programs.PADDING) if masks else None

    def get_config(self):
        table = dataclasses.asdict(self.table)
        return {**super().get_config(), "table": table, "keys": self.keys, "dim": self.dim}


def _exact_roots():
    """TensorFlow's pow(x, 0.5) can be off in its last bit, and a table's square root is not.

    Ftrl subtracts two nearly equal roots, and a unit norm can then make that bit an error of 1e-3.
    """

    def root(x, power):
        assert power == 0.5
        return tf.constant(np.sqrt(x))

    return mock.patch.object(tf, "pow", root)


def is_matrix(variable):
    return hasattr(variable, "step")


class OwnRules:
    """Mixed into an optimizer, it leaves a matrix's update to that matrix's rule, if it has one.

    Keras still unscales and accumulates the matrix's gradient, as it does any other.
    """

    def build(self, variables):
        if not self.built:
            matrices = [variable for variable in variables if is_matrix(variable)]
            by_value = {id(matrix.value): matrix for matrix in matrices}
            self.matrix_of = lambda variable: by_value.get(id(variable))
            self.exclude_from_weight_decay([matrix for matrix in matrices if matrix.step])
        super().build(variables)

    def update_step(self, gradient, variable, learning_rate):
        matrix = self.matrix_of(variable)
        if matrix is not None and matrix.step:
            return matrix.step(gradient, self.learning_rate, self.gradient_accumulation_steps or 1)
        with (
            _exact_roots() if isinstance(self, keras.optimizers.Ftrl) else contextlib.nullcontext()
        ):
            super().update_step(gradient, variable, learning_rate)
        if matrix is not None:
            matrix.finish(gradient)

    def apply(self, grads, trainable_variables=None):
        self.applied_to = lambda: trainable_variables or self._trainable_variables
        super().apply(grads, trainable_variables)

    def _clip_gradients(self, grads):
        return _clipped(
            grads, self.applied_to(), super()._clip_gradients, (None, "global_clipnorm")
        )


def _clipped(grads, variables, clip, kinds):
    """Adds the matrices' penalties. `clip` gets only those whose own clipping is of these kinds."""
    pairs = [
        (v.penalized(g) if is_matrix(v) else g, v) for g, v in zip(grads, variables, strict=True)
    ]
    taken = [not is_matrix(variable) or variable.clipping in kinds for _, variable in pairs]
    clipped = iter(clip([grad for (grad, _), take in zip(pairs, taken, strict=True) if take]))
    return [next(clipped) if take else grad for (grad, _), take in zip(pairs, taken, strict=True)]


def apply_matrix_gradients(pairs, loss_scale, learning_rate):
    """The twin of `mxrec.apply_table_gradients`."""
    grads, variables = zip(*pairs, strict=True)

    def clip(grads):
        shared = any(is_matrix(v) and v.clipping == "global_clipnorm" for v in variables)
        return tf.clip_by_global_norm(grads, rules.CLIP_LIMIT)[0] if shared else grads

    unscaled = [grad / loss_scale for grad in grads]
    grads, others = _clipped(unscaled, variables, clip, ("global_clipnorm",)), []
    for gradient, variable in zip(grads, variables, strict=True):
        if is_matrix(variable):
            variable.step(gradient, learning_rate)
        else:
            others.append((gradient * loss_scale, variable))
    return others
