"""`apply_table_gradients`."""

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from mxrec._comm.world import current_world
from mxrec._keras.anchor import table_of
from mxrec._keras.training import replicas, shares, step_guard, tickets
from mxrec._keras.training.clipping import Clipping, Limits
from mxrec._keras.training.keras_step import Pair, Scaling
from mxrec._keras.training.table_step import TableStep, TableUpdate
from mxrec._tf.autograph import do_not_convert


@do_not_convert
def apply_table_gradients(
    grads_and_vars: Iterable[tuple[Any, Any]], *, loss_scale: Any = 1.0, learning_rate: Any = None
) -> list[tuple[Any, Any]]:
    """Steps the tables among some variables, and returns the other pairs.

    It is for loops whose other weights no stock Keras optimizer trains. All the tables step or
    none does. Under mpirun every rank calls it, and the tables average their gradients.

    >>> layer = mxrec.SparseEmbedding(1, optimizer="sgd", embeddings_initializer="zeros")
    >>> with tf.GradientTape() as tape:
    ...     loss = -100 * layer([7], training=True)
    >>> variables = layer.trainable_variables
    >>> mxrec.apply_table_gradients(zip(tape.gradient(loss, variables), variables))
    []
    >>> layer([7]).numpy().tolist()
    [[1.0]]

    Args:
        grads_and_vars: Pairs of a gradient and its variable. A table's gradient may have been
            scaled, or added to others of that table. If it is None, the table does not step.
        loss_scale: A number or scalar tensor by which the tables' gradients are divided.
        learning_rate: The rate that a table's `ModelLearningRate` follows. A table with no
            optimizer of its own steps by Adam, at this rate or else at 0.001.

    Returns:
        The pairs of all other variables, in order. They are unchanged, unless a table's
        optimizer has `global_clipnorm`: they then share its norm, and are clipped too.
    """
    pairs = list(grads_and_vars)
    with step_guard.counted(id(variable) for _, variable in pairs):
        return _step(pairs, loss_scale, learning_rate)


def _step(pairs: list[Pair], loss_scale: Any, learning_rate: Any) -> list[Pair]:
    tables, updates, others = [], [], []
    for gradient, variable in pairs:
        if (table := table_of(variable)) is None:
            others.append((gradient, variable))
            continue
        tables.append(table)
        if gradient is not None:
            updates.append(
                TableUpdate(table, variable, tf.cast(tickets.without_norm(gradient), tf.float32))
            )
    weighed = shares.weighed(
        [u.ticket for u in updates], [u.anchor for u in updates], last=not others
    )
    updates = [
        TableUpdate(u.table, u.anchor, ticket) for u, ticket in zip(updates, weighed, strict=True)
    ]
    loss_scale = tf.cast(loss_scale, tf.float32)
    limits = Limits.of(tables)

    def clipping_of(updates: Sequence[TableUpdate]) -> Clipping:
        step = TableStep(updates, Scaling(loss_scale), model_rate=learning_rate)
        return Clipping(step, Limits.of(step.tables))

    if not limits.shared:
        if updates:
            replicas.step_once(updates, lambda summed: clipping_of(summed).apply())
        return others
    dense = [gradient for gradient, _ in others if gradient is not None]
    name = tables[limits.shares.index(True)].name
    if dense and current_world() is not None:
        raise ValueError(
            f"Under mpirun, table '{name}' cannot share a global norm with gradients that are yet "
            "to be averaged. Let a DistributedOptimizer take the step, or clip the table by its "
            "own norm, with clipnorm."
        )
    replicas.check_strategy(name)
    replicas.refuse(
        name, "global_clipnorm", "Let a Keras optimizer take the step, or use clipnorm."
    )
    clipping = clipping_of(updates) if updates else None
    parts = [tf.scalar_mul(1 / loss_scale, tf.cast(gradient, tf.float32)) for gradient in dense]
    parts.append(clipping.shared_norm() if clipping else tf.zeros(()))
    factor = limits.factor_for(parts)
    if clipping:
        clipping.apply(factor)
    return [(g if g is None else tf.scalar_mul(tf.cast(factor, g.dtype), g), v) for g, v in others]
