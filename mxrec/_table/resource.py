"""The handle of one C++ table."""

import numpy as np
import tensorflow as tf

from mxrec._config.table_config import TableConfig
from mxrec._tf.library import ops


class TableResource:
    """The handle and the config of a table, and which of its shards this process holds."""

    shards = 1  # the number of ranks among which the rows are divided

    def __init__(self, config: TableConfig) -> None:
        self.config, self.name = config, config.name
        # TensorFlow keeps an eager op's kernel for ever, one for each set of attributes, and every
        # table has its own set. The kernels of a function are freed with the function.
        with tf.device("CPU"):
            create = tf.function(lambda: self.create(awaits_rows=False), autograph=False)
            self.handle = create.get_concrete_function()()

    def shard(self) -> tuple[int, int]:
        """Returns the number of this rank's shard, and how many shards there are."""
        return 0, 1

    def own_capacity(self) -> int:
        """Returns this rank's slice of the table's bound, or 0 if it grows. The slices add up."""
        (capacity, argument), (shard, shards) = self.config.capacity, self.shard()
        if 0 < capacity < shards:
            raise ValueError(
                f"Table '{self.name}' has {argument}={capacity}, which leaves some of the "
                f"{shards} ranks no row. Raise that size."
            )
        return capacity // shards + (shard < capacity % shards)

    def create(self, awaits_rows: bool) -> tf.Tensor:
        """Creates a C++ table. One that `awaits_rows` refuses lookups until it is restored."""
        config = self.config
        capacity, capacity_argument = config.capacity
        if self.shards > 1 and capacity:
            capacity_argument = f"this rank's slice of {capacity_argument}"
        hyperparameters, thresholds = config.step_settings, config.admission
        eviction = thresholds.eviction_threshold
        return ops.mxrec_table_create(
            np.array(config.padding.padding_keys, np.int64),
            np.array(list(hyperparameters.values()), np.float64),
            table_name=config.name,
            dim=config.dim,
            capacity=self.own_capacity(),
            capacity_argument=capacity_argument,
            padding_idx=[] if config.padding.padding_idx is None else [config.padding.padding_idx],
            initializer=config.embeddings_initializer.kind,
            initializer_offset=config.embeddings_initializer.offset,
            initializer_scale=config.embeddings_initializer.scale,
            table_seed=config.seed,
            optimizer=config.optimizer.rule,
            hyperparameter_names=list(hyperparameters),
            max_pending_bytes=config.settings.max_pending_bytes,
            ssd_folders=config.storage.ssd_data_path,
            ram_rows=-(-config.storage.host_vocabulary_size // self.shards),
            access_threshold=thresholds.access_threshold or 0,
            count_weight=thresholds.faae_coefficient,
            eviction_threshold=[] if eviction is None else [eviction],
            awaits_rows=awaits_rows,
            mask_zero=config.padding.mask_zero,
            keep_strings=config.storage.keep_strings,
            row_dtype=config.storage.row_dtype,
            when_full=config.storage.when_full,
            count_keys=config.storage.count_keys,
            halving_period=config.halving_period,
            follows=config.optimizer.follows,
        )
