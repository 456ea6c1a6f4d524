"""The one entry through which a Keras optimizer steps tables."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from mxrec._comm.world import current_world
from mxrec._keras.anchor import table_of
from mxrec._keras.training import averaging, clipping, keras_check, replicas, tickets
from mxrec._keras.training.keras_step import KerasStep, Pair
from mxrec._keras.training.table_step import TableStep, TableUpdate
from mxrec._tf import custom_gradients


def step(
    optimizer: keras.optimizers.Optimizer,
    pairs: Sequence[Pair],
    apply_rest: Callable[[list[Any], list[Any]], Any],
) -> None:
    """Steps the tables among the pairs. At least one table must have a gradient.

    `apply_rest` is Keras's own `apply`, which then gets the other gradients and variables.
    """
    given, rest = [], []
    for gradient, variable in pairs:
        if gradient is None or (table := table_of(variable)) is None:
            rest.append((gradient, variable))
        else:
            ticket = tf.convert_to_tensor(tickets.without_norm(gradient), tf.float32)
            given.append(TableUpdate(table, variable, ticket))
    has_dense = any(gradient is not None for gradient, _ in rest)
    name = given[0].table.name

    custom_gradients.note_table()
    keras_check.require_known_habits(name)
    call = KerasStep(optimizer, [variable for _, variable in pairs], name)
    if has_dense and current_world() is not None:
        averaging.require_averaging()
    if call.scaling.accumulation_steps > 1:
        replicas.refuse(name, "gradient_accumulation_steps", "Leave it out.")
    limits = clipping.Limits.of([update.table for update in given], optimizer)
    updates = [dataclasses.replace(u, ticket=call.due(u.ticket, u.anchor)) for u in given]

    factor = None
    if limits.shared and replicas.are_several():
        updates, factor = _clip_on_this_replica(updates, limits, call, rest)
        limits = limits.unshared()
    applying = averaging.current_call.get()

    def step_tables(updates: Sequence[TableUpdate]) -> None:
        nonlocal factor
        messages = applying and applying.messages
        tables = TableStep(updates, call.scaling, call.optimizers, messages=messages)
        measured = clipping.Clipping(tables, limits)
        if limits.shared:
            factor = limits.factor_for([measured.shared_norm(), call.dense_norm(rest)])
        done = measured.apply(factor if limits.shared else None)
        if applying:
            applying.go_on_after(done)

    replicas.step_once(updates, step_tables)
    for update in given:
        update.table.is_mid_step |= tf.executing_eagerly()
        call.carry_over(update.ticket, update.anchor)
    if has_dense:
        if factor is not None:
            rest = call.clip_dense(rest, factor)
        apply_rest([gradient for gradient, _ in rest], [variable for _, variable in rest])
    else:
        call.count()
    for update in given:
        update.table.is_mid_step = False


def _clip_on_this_replica(
    updates: list[TableUpdate], limits: clipping.Limits, call: KerasStep, rest: list[Pair]
) -> tuple[list[TableUpdate], tf.Tensor]:
    """Clips by this replica's global norm, as Keras does before it adds up the replicas."""
    sharing = [update for update, shares in zip(updates, limits.shares, strict=True) if shares]
    with_norms = tickets.measured([u.table for u in sharing], [u.ticket for u in sharing])
    norm = tf.linalg.global_norm(with_norms) / call.scaling.loss_scale
    factor = limits.factor_for([norm, call.dense_norm(rest)])
    return [
        dataclasses.replace(update, ticket=factor * update.ticket) if shares else update
        for update, shares in zip(updates, limits.shares, strict=True)
    ], factor
