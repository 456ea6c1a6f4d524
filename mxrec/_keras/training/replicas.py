"""Tables under `tf.distribute`, where one table on the host serves all replicas."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from mxrec._comm.world import current_world
from mxrec._config.table_config import SUM_OF_RANKS
from mxrec._keras.training.table_step import TableUpdate
from mxrec._tf.autograph import do_not_convert


def check_strategy(table_name: str) -> None:
    """Raises unless there is no strategy, a OneDeviceStrategy or a MirroredStrategy.

    Other strategies run replicas in other processes, or where mxrec's ops cannot run.
    """
    strategy = tf.distribute.get_strategy()
    if not tf.distribute.has_strategy() or isinstance(strategy, tf.distribute.OneDeviceStrategy):
        return
    refusal = f"Table '{table_name}' cannot run under tf.distribute.{type(strategy).__name__}"
    if not isinstance(strategy, tf.distribute.MirroredStrategy):
        raise RuntimeError(
            f"{refusal}. Use MirroredStrategy for one host's devices, or mpirun for many hosts."
        )
    if current_world() is not None:
        raise RuntimeError(f"{refusal} and mpirun at once. Start a rank for each device instead.")


def are_several() -> bool:
    """Returns whether this code runs in one of several replicas, each in a thread of its own."""
    context = tf.distribute.get_replica_context()
    return context is not None and context.num_replicas_in_sync > 1


def refuse(table_name: str, option: str, way_out: str) -> None:
    if are_several():
        raise ValueError(
            f"Table '{table_name}' cannot train with {option} on several replicas. {way_out}"
        )


def step_once(updates: Sequence[TableUpdate], step: Callable[[Sequence[TableUpdate]], Any]) -> None:
    """Calls `step` once, with the sum of all replicas' gradients. Every replica must call it."""
    check_strategy(updates[0].table.name)
    if not are_several():
        step(updates)
        return
    for config in (update.table.config for update in updates):
        if config.all2all_gradients_op == SUM_OF_RANKS:
            way_out = "Keras divides the loss among them. Raise the table's learning rate instead."
            refuse(config.name, f"all2all_gradients_op={SUM_OF_RANKS!r}", way_out)

    def merged(strategy: tf.distribute.Strategy, tickets: list[Any]) -> None:
        with tf.device("CPU"):
            sums = (tf.add_n(strategy.experimental_local_results(each)) for each in tickets)
            step([dataclasses.replace(u, ticket=t) for u, t in zip(updates, sums, strict=True)])

    merge = do_not_convert(merged)
    tf.distribute.get_replica_context().merge_call(merge, ([update.ticket for update in updates],))
