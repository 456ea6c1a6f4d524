"""`apply_table_gradients`."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from mxrec._training import stepping
from mxrec._training.anchor import table_of
from mxrec._training.keras_step import Scaling


@tf.autograph.experimental.do_not_convert
def apply_table_gradients(
    grads_and_vars: Iterable[tuple[Any, Any]], *, loss_scale: Any = 1.0
) -> list[tuple[Any, Any]]:
    """Steps the tables among some variables, each with its own optimizer, and returns the rest.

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

    Returns:
        The pairs of all other variables, unchanged and in order.
    """
    claims, others = [], []
    for gradient, variable in grads_and_vars:
        if (table := table_of(variable)) is None:
            others.append((gradient, variable))
        elif gradient is not None:
            claims.append(stepping.Claim(table, variable, tf.cast(gradient, tf.float32)))
    if claims:
        stepping.step(claims, Scaling(tf.cast(loss_scale, tf.float32)))
    return others
