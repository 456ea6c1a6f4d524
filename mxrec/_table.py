"""The Python side of one C++ table."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mxrec import _ids, _internals, _table_state
from mxrec._library import ops
from mxrec._stepping import Step
from mxrec._table_config import TableConfig

_NO_ANCHOR = np.zeros(0, np.float32)


class Table(tf.saved_model.experimental.TrackableResource):
    """The rows behind a `SparseEmbedding`, reached as `layer.table`.

    Every method works eagerly and in `tf.function`, and from any thread. Keys are integers or
    strings, as in the layer.

    >>> table = mxrec.SparseEmbedding(2).table
    >>> table.assign([7], [[1.0, 2.0]])
    >>> table.lookup([7, 8]).numpy().tolist()
    [[1.0, 2.0], [0.0, 0.0]]
    """

    def __init__(self, config: TableConfig) -> None:
        super().__init__(device="CPU")
        self._config = config
        # Made now, as the first use may be inside a graph.
        self.resource_handle  # noqa: B018

    @property
    def optimizer(self) -> keras.optimizers.Optimizer:
        """The object that gives the table its learning rate at each step."""
        return self._config.optimizer.source

    @tf.autograph.experimental.do_not_convert
    def size(self) -> tf.Tensor:
        """The number of keys that have a row."""
        return self._stats().keys

    @tf.autograph.experimental.do_not_convert
    def lookup(self, keys: Any) -> Any:
        """The keys' rows, as the layer reads them in inference without a combiner."""
        return self._lookup(_ids.divide(self._as_ids(keys), None, pooled=False))

    @tf.autograph.experimental.do_not_convert
    def assign(self, keys: Any, values: Any) -> None:
        """Sets rows. `values` has the shape of `keys` plus `[dim]`.

        A key that has a row keeps its optimizer state. A repeated key takes its last values, and
        `padding_idx`, which is never stored, is passed over.
        """
        values = tf.cast(_ids.as_tensor(values, tf.float32), tf.float32)
        ops.mxrec_table_assign(self.resource_handle, _ids.as_keys(self._as_ids(keys)), values)

    @tf.autograph.experimental.do_not_convert
    def remove(self, keys: Any) -> None:
        """Forgets keys, optimizer state included. Absent keys are passed over."""
        ops.mxrec_table_remove(self.resource_handle, _ids.as_keys(self._as_ids(keys)))

    @tf.autograph.experimental.do_not_convert
    def export(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Every key, `[size]`, and its row, `[size, dim]`."""
        keys, values = ops.mxrec_table_export(self.resource_handle, dim=self._config.dim)
        return keys, values

    @tf.autograph.experimental.do_not_convert
    def evict(self) -> tf.Tensor:
        """The number of keys evicted: 0, as a table keeps a key until it is removed."""
        return tf.constant(0, tf.int64)

    @tf.autograph.experimental.do_not_convert
    def stats(self) -> dict[str, Any]:
        """Counts that describe the table: Python numbers eagerly, tensors in a graph."""
        stats = self._stats()._asdict()
        del stats["table_seed"]
        # Every row is in RAM, and a key is admitted at once and stays.
        stats |= dict.fromkeys(("evicted", "pending_keys", "disk_keys"), tf.constant(0, tf.int64))
        stats["cache_hit_rate"] = tf.constant(1.0)
        if tf.executing_eagerly():
            return {name: value.numpy().item() for name, value in stats.items()}
        return stats

    def _stats(self) -> Any:
        return ops.mxrec_table_stats(self.resource_handle)

    def _seed(self) -> int:
        """Read from the table, since loading weights replaces it."""
        with tf.init_scope():
            return int(self._stats().table_seed)

    def _as_ids(self, ids: Any) -> Any:
        ids = _ids.as_tensor(ids, tf.int64)
        _ids.check_key_dtype(ids.dtype, self._config.name)
        return ids

    def _lookup(
        self,
        bags: _ids.Bags,
        combiner: str | None = None,
        *,
        anchor: Any = None,
        training: bool = False,
        send_count: int = 0,
        default_value: Any = None,
        dtype: Any = tf.float32,
    ) -> Any:
        if default_value is None:
            default_value = np.float32(self._config.default_value)
        outputs = ops.mxrec_table_lookup(
            self.resource_handle,
            _NO_ANCHOR if anchor is None else anchor,
            _ids.as_keys(bags.ids),
            default_value=default_value,
            mode=combiner or "sum",
            dim=self._config.dim,
            pooled=combiner is not None,
            training=training,
            anchored=anchor is not None,
            send_count=send_count,
            **bags.op_arguments(tf.float32),
        )
        return bags.restructure(tf.cast(outputs.out, dtype))

    def _step(self, tickets: tf.Tensor, step: Step) -> None:
        rate = _internals.learning_rate_source(self.optimizer)
        is_schedule = isinstance(rate, keras.optimizers.schedules.LearningRateSchedule)
        if is_schedule and step.optimizer is not self.optimizer:
            # Nothing advances that optimizer's own count, and other tables may share it.
            rate = rate(self._stats().steps)
        else:
            rate = self.optimizer.learning_rate
        ops.mxrec_table_step(
            self.resource_handle,
            tickets,
            tf.cast(rate, tf.float32),
            step.loss_scale,
            accumulation_steps=step.accumulation_steps,
            dynamic_scaler=step.dynamic_scaler,
        )

    # The rest is what TensorFlow asks of a resource that it can checkpoint and export.

    def _create_resource(self) -> tf.Tensor:
        config = self._config
        capacity, capacity_argument = config.capacity
        hyperparameters = config.optimizer.hyperparameters
        return ops.mxrec_table_create(
            np.array(config.padding_keys, np.int64),
            np.array(list(hyperparameters.values()), np.float64),
            table_name=config.name,
            dim=config.dim,
            capacity=capacity,
            capacity_argument=capacity_argument,
            padding_idx=[] if config.padding_idx is None else [config.padding_idx],
            initializer=config.initializer.kind,
            initializer_offset=config.initializer.offset,
            initializer_scale=config.initializer.scale,
            table_seed=config.seed,
            optimizer=config.optimizer.rule,
            hyperparameter_names=list(hyperparameters),
            max_pending_bytes=config.settings.max_pending_bytes,
        )

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        return _table_state.save(self.resource_handle, self._config)

    def _restore_from_tensors(self, restored_tensors: Mapping[str, Any]) -> None:
        _table_state.restore(self.resource_handle, self._config, restored_tensors)
