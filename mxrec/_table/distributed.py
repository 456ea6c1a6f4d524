"""A table under mpirun: divided among the ranks or, with `is_dp`, whole on each."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from mxrec._checkpoint.arrays import SHARD_COUNTERS, row_fields
from mxrec._comm.world import World, current_world, joined_world
from mxrec._config.table_config import TableConfig
from mxrec._table import exchanges, sharded_retrieval
from mxrec._table.core import TableCore
from mxrec._table.retrieval import Search
from mxrec._tf.in_turn import in_turn, numpy_in_turn
from mxrec._tf.library import ops


def new_table(config: TableConfig) -> TableCore:
    world = current_world()
    return TableCore(config) if world is None else DistributedTable(_agreed(config, world))


def _agreed(config: TableConfig, world: World) -> TableConfig:
    """Checks that every rank creates this table, and gives them rank 0's seed if none was set."""
    own = config.optimizer.source
    settings = {
        "name": config.name,
        **config.arguments(),
        "ssd_data_path": bool(config.storage.ssd_data_path),
        "seed": None if config.seed_was_drawn else config.seed,
        "optimizer": (config.optimizer.rule, config.optimizer.hyperparameters),
        "learning_rate": own and own.get_config()["learning_rate"],
        "mxrec.init's use_dynamic": config.settings.use_dynamic,
        "mxrec.init's use_dynamic_expansion": config.settings.use_dynamic_expansion,
        "mxrec.init's wire_dtype": config.settings.wire_dtype,
    }
    texts = {name: repr(value) for name, value in settings.items()}
    (seed, first), *others = world.all_gather("creating a table", (config.seed, texts))
    for rank, (_, theirs) in enumerate(others, 1):
        for name in (name for name in first if first[name] != theirs[name]):
            raise ValueError(
                f"Table '{config.name}' differs between ranks: {name} is {first[name]} on rank 0, "
                f"but {theirs[name]} on rank {rank}. Create the same tables, in the same order, "
                "on every rank."
            )
    return dataclasses.replace(config, seed=seed)


class DistributedTable(TableCore):
    """`lookup`, `contains`, `usage`, `top_k`, `random_keys`, `assign` and `remove` reach all of it.

    Every rank must call those. `shrink` takes the whole table's size, and every other method
    speaks of this rank's share.
    """

    def __init__(self, config: TableConfig) -> None:
        self.shards = 1 if config.is_dp else joined_world().size
        super().__init__(config)

    def shard(self) -> tuple[int, int]:
        return joined_world().rank % self.shards, self.shards

    def ask(self, what: str, op: Any, keys: tf.Tensor) -> tf.Tensor:
        if self.shards == 1:
            return super().ask(what, op, keys)
        return exchanges.ask_owners(f"{what}: {self.name}", self, keys, op)

    def top_k(self, search: Search) -> tuple[tf.Tensor, tf.Tensor]:
        if self.shards == 1:
            return super().top_k(search)
        return sharded_retrieval.top_k(self.name, search, self.search_shard)

    def draw(self, count: Any, power: Any, seed: Any, strings: bool) -> tuple[tf.Tensor, ...]:
        # The ranks' draws differ, even where they all have one seed.
        seed = tf.bitwise.bitwise_xor(seed, np.int64(joined_world().rank << 32))
        own = functools.partial(super().draw, power=power, seed=seed, strings=strings)
        return own(count) if self.shards == 1 else sharded_retrieval.draw(self.name, count, own)

    def _owners(self, keys: Any) -> tf.Tensor:
        return ops.mxrec_key_owners(keys, ranks=self.shards)

    def owns(self, keys: Any) -> Any:
        return self._owners(keys).numpy() == self.shard()[0]

    def own_part(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        if self.shards == 1:
            return state
        own = dict(state)
        # What the whole table has counted goes to the first shard, so that the sums stay true.
        if self.shard()[0] != 0:
            counters = tf.convert_to_tensor(state["counters"])
            parts = counters[: SHARD_COUNTERS.start], [0, 0], counters[SHARD_COUNTERS.stop :]
            own["counters"] = tf.concat(parts, 0)
        for keys, names in [
            (state["keys"], row_fields(state)),
            (tf.convert_to_tensor(state["pending"])[:, 0], ("pending",)),
            (state["removed"], ("removed",)),
        ]:
            places = tf.where(self._owners(keys) == self.shard()[0])[:, 0]
            for name in names:
                # An array that the table has no use for is empty.
                own[name] = tf.gather(state[name], places[: tf.shape(state[name], tf.int64)[0]])
        return own

    def to_owners(self, what: str, keys: tf.Tensor, *more: tf.Tensor) -> list[tf.Tensor]:
        def send(owners: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
            chosen = [owners == rank % self.shards for rank in range(joined_world().size)]
            name = f"{what}: {self.name}"
            return [exchanges.send_rows(name, array, chosen) for array in arrays]

        tensors = [tf.reshape(keys, [-1]), *more]
        inputs = [self._owners(tensors[0]), *tensors]
        return numpy_in_turn(send, inputs, [tensor.dtype for tensor in tensors])

    def assign(self, keys: tf.Tensor, values: tf.Tensor, *strings: tf.Tensor, **_: Any) -> None:
        dim = self.config.dim
        message = f"The values for table '{self.name}' must be a row for each key."
        expected = tf.concat([tf.shape(keys), [dim]], 0)
        with tf.control_dependencies(
            [tf.debugging.assert_equal(tf.shape(values), expected, message)]
        ):
            rows = tf.reshape(values, [-1, dim])
        own = self.to_owners("assign", keys, rows, *(tf.reshape(each, [-1]) for each in strings))
        in_turn(super().assign, *own, with_ranks=True)

    def remove(self, keys: tf.Tensor) -> None:
        super().remove(*self.to_owners("remove", keys))

    def check_whole(self) -> None:
        super().check_whole()
        if self.shards > 1 and self.config.is_save:
            raise RuntimeError(
                f"Table '{self.name}' is divided among {self.shards} ranks, so no file "
                "of one rank can hold it. Use mxrec.save_checkpoint or mxrec.export_model."
            )
