"""`prefetch`."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from mxrec._bags import kernels
from mxrec._base.runtime import set_to
from mxrec._base.stack import warn_user
from mxrec._keras.anchor import tables_of
from mxrec._table.core import TableCore
from mxrec._tf.autograph import do_not_convert
from mxrec._tf.library import ops
from mxrec._tf.subgraphs import Subgraph

_BATCHES_AHEAD = 2  # row_cache.cc counts on this.


def prefetch(dataset: tf.data.Dataset, model: keras.Layer | Callable[..., Any]) -> tf.data.Dataset:
    """Reads the next two batches' rows from SSD while the current batch trains.

    Call it last in a pipeline, after `batch` and `cache`. The rows go to the system's page cache,
    so no table and no result changes. Tables that are all in RAM need nothing, and get nothing.

    Args:
        dataset: Batches as `fit` takes them: inputs, alone or in a tuple with labels and weights.
        model: The model that will be called on the inputs. It is traced once, to learn which ids go
            to which table. For a custom step, pass a function that takes a batch as in
            `Dataset.map`, and makes the lookups.

    Returns:
        A dataset of the same batches.
    """
    if not isinstance(dataset, tf.data.Dataset):
        raise TypeError(f"`dataset` must be a tf.data.Dataset. Received: {type(dataset).__name__}")
    if not callable(model):
        raise TypeError(f"`model` must be a Keras model or a function. Received: {model!r}")
    is_tuple = type(dataset.element_spec) is tuple
    subgraph, lookups = _trace(model, dataset.element_spec)
    tables = [table for table, _ in lookups]
    tables += tables_of(model) if isinstance(model, keras.Layer) else []
    if not tables:
        raise ValueError(f"{model!r} looks up no mxrec table, so there is nothing to prefetch.")
    lookups = [(table, keys) for table, keys in lookups if _is_on_ssd(table) and subgraph.has(keys)]
    _warn_of_gaps(tables, [table for table, _ in lookups])

    @do_not_convert
    def fetch(*batch: Any) -> Any:
        if lookups:
            copies = subgraph.copy([keys for _, keys in lookups], _tensors_in(batch))
            for (table, _), keys in zip(lookups, copies, strict=True):
                ops.mxrec_table_prefetch(table.handle, keys)
        return batch if is_tuple else batch[0]

    return dataset.map(fetch).prefetch(_BATCHES_AHEAD)


class _Noting(kernels.Kernels):
    def __init__(self) -> None:
        self.lookups: list[tuple[TableCore, tf.Tensor]] = []

    def note_keys(self, table: TableCore, keys: tf.Tensor) -> None:
        self.lookups.append((table, keys))


def _trace(model: Any, spec: Any) -> tuple[Subgraph, list[tuple[TableCore, Any]]]:
    """A model that builds itself is traced twice, so the lookups may be of two graphs."""
    noting, arguments, is_tuple = _Noting(), {}, type(spec) is tuple

    def forward(*batch: Any) -> None:
        arguments[tf.compat.v1.get_default_graph()] = _tensors_in(batch)
        if isinstance(model, keras.Layer):
            model(
                keras.utils.unpack_x_y_sample_weight(batch if is_tuple else batch[0])[0],
                training=True,
            )
        else:
            model(*batch)

    strategy = getattr(model, "distribute_strategy", tf.distribute.get_strategy())
    with strategy.scope(), set_to(kernels.current, noting):
        graph = tf.function(forward).get_concrete_function(*spec if is_tuple else [spec]).graph
    return Subgraph(graph, arguments[graph]), noting.lookups


@do_not_convert
def _tensors_in(batch: Any) -> list[tf.Tensor]:
    return list(filter(tf.is_tensor, tf.nest.flatten(batch, expand_composites=True)))


def _is_on_ssd(table: TableCore) -> bool:
    return bool(table.config.storage.ssd_data_path)


def _warn_of_gaps(tables: list[TableCore], fetched: list[TableCore]) -> None:
    if missed := sorted({t.name for t in tables if _is_on_ssd(t) and t not in fetched}):
        warn_user(
            f"The rows of the tables {missed} cannot be prefetched. Their ids must follow from the "
            "batch alone, outside any tf.function, branch or loop of the model's own. In place of "
            "the model, pass a function that looks up the ids that are known beforehand."
        )
    if sharded := sorted({table.name for table in fetched if table.shards > 1}):
        warn_user(
            f"The tables {sharded} are sharded, and a rank sees no other's next batch. It "
            "prefetches only those rows of its own batches that it holds itself."
        )
