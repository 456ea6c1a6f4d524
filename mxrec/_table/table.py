"""`layer.table`."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf

from mxrec._bags import kernels
from mxrec._bags.ids import as_bags, as_keys, as_tensor, map_ids
from mxrec._base import arguments
from mxrec._table import retrieval, table_state
from mxrec._table.core import TableCore
from mxrec._table.feature import Feature, look_up
from mxrec._table.optimizer_state import assign_with_state
from mxrec._tf import custom_gradients, tapes, tf_internals
from mxrec._tf.autograph import do_not_convert
from mxrec._tf.library import ops

_PRIVATE_STATS = "reads", "misses", "table_seed", "version", "delta_base", "left_out"


class Table(tf.saved_model.experimental.TrackableResource):
    """The rows behind a `SparseEmbedding`, reached as `layer.table`.

    Every method works eagerly and in `tf.function`, and from any thread. Keys are integers or
    strings, as in the layer.

    >>> table = mxrec.SparseEmbedding(2).table
    >>> table.assign([7], [[1.0, 2.0]])
    >>> table.lookup([7, 8]).numpy().tolist()
    [[1.0, 2.0], [0.0, 0.0]]
    """

    def __init__(self, core: TableCore, anchor: Callable[[], Any] = lambda: None) -> None:
        """`anchor` returns the variable that takes the table's gradient, or None."""
        super().__init__(device="CPU")
        self._core, self._resource_handle, self._anchor = core, core.handle, anchor

    @property
    def optimizer(self) -> keras.optimizers.Optimizer | None:
        """The table's own optimizer, or None if it follows the model's."""
        return self._core.config.optimizer.source

    @do_not_convert
    def reset_optimizer(self) -> None:
        """Drops the optimizer's state and the step count, and keeps the rows.

        A table that follows the model's optimizer then holds values alone, until its next step.
        """
        ops.mxrec_table_reset_optimizer(self._core.handle)

    @do_not_convert
    def size(self) -> tf.Tensor:
        """The number of keys that have a row."""
        return self._core.stats().keys

    @do_not_convert
    def lookup(self, keys: Any) -> Any:
        """The keys' rows, as the layer reads them in inference without a combiner."""
        bags = as_bags(self._core.as_ids(keys), None, pooled=False)
        return look_up([Feature(kernels.current.get().table(self._core), bags)])[0]

    @do_not_convert
    def contains(self, keys: Any) -> Any:
        """Whether each key has a row, in the structure of `keys`. It inserts and counts nothing."""
        table = kernels.current.get().table(self._core)
        return map_ids(lambda ids: table.contains(as_keys(ids)), self._core.as_ids(keys))

    @do_not_convert
    def usage(self, keys: Any) -> Any:
        """Each key's score, as float64 in the structure of `keys`. The lowest is evicted first.

        With `count_keys` or `when_full="lfu"` it is the aged count of the key's occurrences in
        training, and under `"lru"` the number of the last step or `assign` that named it. A key
        without a row has 0.
        """
        self._require_scores("usage")

        def scores(ids: tf.Tensor) -> tf.Tensor:
            return self._core.ask("usage", ops.mxrec_table_usage, as_keys(ids))

        return map_ids(scores, self._core.as_ids(keys))

    @do_not_convert
    def assign(
        self,
        keys: Any,
        values: Any,
        optimizer_state: Sequence[Any] | None = None,
        *,
        optimizer: Any = None,
        steps: int | None = None,
    ) -> None:
        """Sets rows. A repeated key takes its last values, and `padding_idx` is passed over.

        Args:
            keys: The keys, which need not have rows yet.
            values: Their rows, in the shape of `keys` plus `[dim]`.
            optimizer_state: A list with an array of that shape for each slot of the optimizer, in
                Keras's order, such as `[momentum, velocity]` for Adam. It is set eagerly only.
                Without it, a key that has a row keeps its state.
            optimizer: With state for a table that follows the model's optimizer: that optimizer.
            steps: With state for a table that has its own optimizer: the steps taken so far.
        """
        values = tf.cast(as_tensor(values, tf.float32), tf.float32)
        ids = self._core.as_ids(keys)
        strings = [ids] if self._core.config.storage.keep_strings and ids.dtype == tf.string else []
        if optimizer_state is not None:
            assign_with_state(self._core, ids, values, strings, optimizer_state, optimizer, steps)
        elif optimizer is not None or steps is not None:
            raise ValueError("`optimizer` and `steps` describe `optimizer_state`. Give that too.")
        else:
            self._core.assign(as_keys(ids), values, *strings)

    @do_not_convert
    def remove(self, keys: Any) -> None:
        """Forgets keys, with their optimizer state and counts. Absent keys are passed over."""
        self._core.remove(as_keys(self._core.as_ids(keys)))

    @do_not_convert
    def export(self, strings: bool = False) -> tuple[tf.Tensor, tf.Tensor]:
        """Every key in rising order, `[size]`, and its row, `[size, dim]`.

        Under a tape, the rows take gradients as a dense matrix would. With `strings`, a table that
        has `keep_strings` gives the string ids in place of their keys.
        """
        table = kernels.current.get().table(self._core)
        keys, rows = table.export(retrieval.wants_strings(table.config, strings))
        if (anchor := self._anchor_to_train(table)) is None:
            return keys, rows
        if table.shards > 1:
            return keys, _without_gradient(
                rows,
                [anchor],
                f"export() gives one rank's share of table '{table.name}', and a loss over that "
                "would miss the others. Create the layer with is_dp=True, or use random_keys.",
            )
        feature = Feature(table, as_bags(keys, None, pooled=False), anchor=anchor)
        return keys, look_up([feature], training=False)[0]

    @do_not_convert
    def top_k(
        self,
        queries: Any,
        k: Any,
        *,
        exclude: Any = None,
        strings: bool = False,
        cosine: bool = False,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Each query's `k` best keys by dot product, exactly. Returns their scores, and the keys.

        They are sorted by score, and at equal scores the lower key comes first. No padding is among
        them. If too few keys are left, the last places have the score -inf and the key -1, or "".

        >>> table = mxrec.SparseEmbedding(1).table
        >>> table.assign([7, 8, 9], [[1.0], [3.0], [2.0]])
        >>> [each.numpy().tolist() for each in table.top_k([[2.0]], 3, exclude=[[9]])]
        [[[6.0, 2.0, -inf]], [[8, 7, -1]]]

        Args:
            queries: Finite numbers, `[..., dim]`. Both results are `[..., k]`.
            k: How many keys each query gets.
            exclude: Each query's own ids to leave out: `[..., n]`, or ragged or sparse rows.
            strings: Gives the string ids of a table that has `keep_strings`, in place of keys.
            cosine: Scores by the cosine instead.
        """
        table, queries = kernels.current.get().table(self._core), as_tensor(queries, tf.float32)
        if isinstance(exclude, list) and len({np.shape(row) for row in exclude}) > 1:
            flat = self._core.as_ids([each for row in exclude for each in row])
            exclude = tf.RaggedTensor.from_row_lengths(flat, list(map(len, exclude)))
        exclude = None if exclude is None else self._core.as_ids(exclude)
        scores, keys = retrieval.top_k(table, queries, k, exclude, strings, cosine)
        if not table.is_frozen and tf_internals.may_take_gradient():
            message = (
                f"The scores of top_k take no gradient. Look the keys up in layer '{table.name}' "
                "and multiply them by the queries, or pass the scores through tf.stop_gradient."
            )
            scores = _without_gradient(scores, [queries, self._anchor_to_train(table)], message)
        return scores, keys

    @do_not_convert
    def random_keys(
        self, count: Any, *, power: Any = 0.0, seed: Any = None, strings: bool = False
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Draws keys with replacement. Returns them, and the logarithm of each one's chance.

        Each call draws anew, and none draws padding. A table without keys, as at the first step
        of training, gives two empty vectors.

        Args:
            count: How many keys to draw.
            power: 0 gives every key the same chance. Up to 4, a key's chance is in proportion to
                its `usage` to this power, which needs `count_keys=True`.
            seed: With one, two tables that have had the same calls draw the same keys. Defaults to
                a number from TensorFlow's global seed.
            strings: Gives the string ids of a table that has `keep_strings`, in place of keys.
        """
        config = self._core.config
        if seed is None:
            seed = tf.random.uniform((), maxval=arguments.INT64_MAX, dtype=tf.int64)
        keys, weights, total, _ = self._core.draw(
            retrieval.size_argument("count", count, 0),
            retrieval.power_argument(config, power),
            retrieval.size_argument("seed", seed, arguments.INT64_MIN),
            retrieval.wants_strings(config, strings),
        )
        return keys, tf.cast(tf.math.log(tf.cast(weights, tf.float64) / total), tf.float32)

    def _anchor_to_train(self, table: Any) -> Any:
        """Returns None unless a gradient may be taken of what is read from the table now."""
        anchor = None if table.is_frozen else self._anchor()
        if anchor is None or not (anchor.trainable and tf_internals.may_take_gradient()):
            return None
        return anchor.value

    @do_not_convert
    def sample(self, count: int = 4096) -> tuple[tf.Tensor, tf.Tensor]:
        """Like `export()`, for at most `count` keys that are spread evenly over the table."""
        count = arguments.integer("count", count, low=0)
        return tuple(ops.mxrec_table_sample(self._core.handle, count, dim=self._core.config.dim))

    @do_not_convert
    def evict(self) -> tf.Tensor:
        """Removes each key not trained for `eviction_threshold`. Returns how many had a row."""
        return ops.mxrec_table_evict(self._core.handle)

    @do_not_convert
    def shrink(self, n: Any) -> tf.Tensor:
        """Keeps the `n` keys of the highest `usage`, and frees memory. Returns how many it evicted.

        Padding keys stay, and count among the `n`. Under mpirun `n` is for the whole table, and
        each rank keeps its slice.
        """
        self._require_scores("shrink")
        keep = retrieval.size_argument("n", n, 0)
        shard, shards = self._core.shard()
        # Every rank is to refuse a negative one.
        own = tf.where(keep < 0, keep, (keep - shard - 1) // shards + 1)
        return ops.mxrec_table_shrink(self._core.handle, own)

    @do_not_convert
    def set_clock(self, now: Any) -> None:
        """Sets the clock that eviction reads, to repair it or to let it take a long jump.

        Keys last trained after `now` then count from `now`.
        """
        ops.mxrec_table_set_clock(self._core.handle, now)

    @do_not_convert
    def stats(self) -> dict[str, Any]:
        """Counts that describe the table: Python numbers eagerly, tensors in a graph."""
        counts = self._core.stats()._asdict()
        counts["cache_hit_rate"] = 1 - counts["misses"] / tf.maximum(counts["reads"], 1)
        counts |= ops.mxrec_table_more_stats(self._core.handle)._asdict()
        stats = {name: n for name, n in counts.items() if name not in _PRIVATE_STATS}
        if tf.executing_eagerly():
            return {name: value.numpy().item() for name, value in stats.items()}
        return stats

    def import_recsdk(
        self,
        directory: str | os.PathLike[str],
        *,
        step: int | None = None,
        skip_mismatch: bool = False,
    ) -> None:
        """Assigns the rows of a table that Ascend RecSDK saved. It runs eagerly.

        Args:
            directory: Holds the folders `key` and `embedding`. Every slice is read, with the state
                of the table's optimizer.
            step: How many steps that state has taken. Defaults to N in the name of the folder
                above, `sparse-model-N`.
            skip_mismatch: Import the rest, though rows on SSD or optimizer state cannot be read.
        """
        from mxrec._recsdk import saved_tables  # That part builds on this one.

        with tf.init_scope():
            saved_tables.import_into(self._core, directory, step, skip_mismatch)

    def _require_scores(self, method: str) -> None:
        if self._core.config.storage.scoring is None:
            raise ValueError(
                f"Table '{self._core.name}' keeps no scores, which `{method}` needs. Create its "
                "layer with count_keys=True, or with when_full='lru' or 'lfu' and a size."
            )

    def __repr__(self) -> str:
        return f"<mxrec table '{self._core.name}'>"

    def __copy__(self) -> "Table":
        return Table(self._core, self._anchor)

    def __deepcopy__(self, _memo: Any) -> "Table":
        return Table(self._core.copy(self._core.config))

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"Table '{self._core.name}' cannot be pickled apart from its layer. Pickle the "
            "layer, or the result of its get_weights()."
        )

    # The rest is what TensorFlow asks of a resource that it can checkpoint and export.

    def _create_resource(self) -> tf.Tensor:
        return self._core.create(awaits_rows=self._core.config.is_save)

    def _export_to_saved_model_graph(self, object_map: Any, *rest: Any, **named: Any) -> Any:
        handles = super()._export_to_saved_model_graph(object_map, *rest, **named)
        object_map[self]._core = self._core.with_handle(object_map[self].resource_handle)
        return handles

    @do_not_convert
    def _copy_trackable_to_cpu(self, object_map: Any) -> None:
        """An asynchronous checkpoint writes this copy, while training goes on."""
        core = self._core
        core.check_whole()
        if self not in object_map:
            with tf.init_scope():
                object_map[self] = Table(type(core)(core.config))
        if core.config.is_save:
            table_state.merge(object_map[self]._core, table_state.save(core), "whole")

    @do_not_convert
    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        self._core.check_whole()
        state, saved = table_state.save(self._core), tf_internals.names_being_restored()
        return state if saved is None or not state else table_state.with_extras(state, saved)

    @do_not_convert
    def _restore_from_tensors(self, restored_tensors: Mapping[str, Any]) -> None:
        self._core.restore(restored_tensors)


def _without_gradient(result: tf.Tensor, sources: list[Any], message: str) -> tf.Tensor:
    """Returns `result`, whose gradient towards any of the sources raises in place of being None.

    It checks at run time, since a tf.function passes zeros for an output that the loss ignores.
    """

    @tf.custom_gradient
    def guarded(value: tf.Tensor, *inputs: tf.Tensor) -> Any:
        def gradient(upstream: tf.Tensor) -> list[Any]:
            is_unused = tf.reduce_all(tf.equal(upstream, 0))
            with tf.control_dependencies([tf.debugging.Assert(is_unused, [message])]):
                zero = tf.identity(0.0)
            return [None, *(tf.zeros_like(each) + tf.cast(zero, each.dtype) for each in inputs)]

        return tf.identity(value), gradient

    custom_gradients.note_table()
    given = tapes.read_all([each for each in sources if each is not None])
    return guarded(tf.stop_gradient(result), *(each for each in given if each.dtype.is_floating))


def core_of(table: Table) -> TableCore:
    return table._core
