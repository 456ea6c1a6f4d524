"""The handle of one C++ table."""

from typing import Any

import numpy as np
import tensorflow as tf

from mxrec._config.table_config import TableConfig
from mxrec._tf.library import ops


class TableResource(tf.saved_model.experimental.TrackableResource):
    """All that a lookup knows of a table: its handle, its config, and which shard is here."""

    # The number of ranks over which the rows are divided. See distributed.py.
    _shards = 1

    def __init__(self, config: TableConfig) -> None:
        super().__init__(device="CPU")
        self._config = config
        # TensorFlow keeps an eager op's kernel for ever, one for each set of attributes, and no two
        # tables have the same. A function's goes with the function.
        with tf.device("CPU"):
            create = tf.function(lambda: self._create(awaits_rows=False), autograph=False)
            self._resource_handle = create.get_concrete_function()()

    def __repr__(self) -> str:
        return f"<mxrec table '{self._config.name}'>"

    def _shard(self) -> tuple[int, int]:
        """Which shard this rank holds, and of how many."""
        return 0, 1

    def _owns(self, keys: Any) -> Any:
        """Which of these keys belong on this rank, as an index into them."""
        return slice(None)

    def _create_resource(self) -> tf.Tensor:
        """What a SavedModel runs as it loads."""
        return self._create(awaits_rows=self._config.is_save)

    def _create(self, awaits_rows: bool) -> tf.Tensor:
        config = self._config
        capacity, capacity_argument = config.capacity
        if self._shards > 1 and capacity:
            capacity_argument = f"this rank's slice of {capacity_argument}"
        hyperparameters, thresholds = config.step_settings, config.thresholds
        eviction = thresholds.eviction_threshold
        return ops.mxrec_table_create(
            np.array(config.padding_keys, np.int64),
            np.array(list(hyperparameters.values()), np.float64),
            table_name=config.name,
            dim=config.dim,
            capacity=-(-capacity // self._shards),
            capacity_argument=capacity_argument,
            padding_idx=[] if config.padding_idx is None else [config.padding_idx],
            initializer=config.initializer.kind,
            initializer_offset=config.initializer.offset,
            initializer_scale=config.initializer.scale,
            table_seed=config.seed,
            optimizer=config.optimizer.rule,
            hyperparameter_names=list(hyperparameters),
            max_pending_bytes=config.settings.max_pending_bytes,
            ssd_folders=config.ssd_data_path,
            ram_rows=-(-config.host_vocabulary_size // self._shards),
            access_threshold=thresholds.access_threshold or 0,
            count_weight=thresholds.faae_coefficient,
            eviction_threshold=[] if eviction is None else [eviction],
            awaits_rows=awaits_rows,
            mask_zero=config.mask_zero,
            keep_strings=config.keep_strings,
            row_dtype=config.row_dtype,
            when_full=config.when_full,
            halving_period=config.halving_period,
            follows=config.optimizer.follows,
        )
