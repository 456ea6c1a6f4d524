"""`export_model`."""

import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mxrec._bags import kernels
from mxrec._base import arguments, progress
from mxrec._base.runtime import set_to
from mxrec._checkpoint import arrays, files
from mxrec._comm import together
from mxrec._export import publishing, signatures
from mxrec._export.endpoints import BATCHABLE, Endpoint
from mxrec._export.endpoints import parse as parse_endpoints
from mxrec._export.frozen import QUANTIZATIONS, FrozenTable, StockKernels
from mxrec._keras.anchor import tables_of
from mxrec._keras.saving import between_steps
from mxrec._keras.training import averaging
from mxrec._table import exchanges, table_state
from mxrec._table.core import TableCore
from mxrec._table.table import Table
from mxrec._tf import keras_internals, tf_internals

_OP = "export_model"
_PIECE_BYTES = 2 << 20


def export_model(
    model: keras.Model,
    path: str | os.PathLike[str],
    *,
    input_signature: Any = None,
    quantize: str | None = None,
    version: int | None = None,
    endpoints: Mapping[str, Any] | None = None,
) -> None:
    """Writes a SavedModel of stock TensorFlow ops, which serves without mxrec.

    Its function `serve` takes what the model takes. Its signatures take dense tensors only. In
    `serve` and `serving_default` a ragged input `x` is `x_values` and `x_row_splits`, and a sparse
    one `x_indices`, `x_values` and `x_dense_shape`. In `serve_batchable` they are padded, so that
    every tensor has the batch first. Under mpirun every rank calls this, and rank 0 gathers the
    tables and writes. An export that fails leaves an earlier one at `path` as it was.

    Args:
        model: A built model.
        path: A folder, local or remote.
        input_signature: A list with an entry for each argument of the model: a `tf.TypeSpec`,
            `keras.InputSpec` or Keras tensor, or a structure of them. Defaults to the inputs of
            a functional or Sequential model.
        quantize: `"float16"`, or `"int8"` with a scale and offset for each row.
        version: Writes to a new folder of this number in `path`, as TensorFlow Serving expects.
        endpoints: More functions and signatures by name, which share one copy of each table. Each
            is a Keras model, a `tf.function` with an input signature, or a pair of any callable
            and its `input_signature`. `serve` is then left out if the model's inputs are unknown.

    Raises:
        tf.errors.AlreadyExistsError: If `path` has that version.
    """
    if quantize not in QUANTIZATIONS:
        raise ValueError(
            f"`quantize` must be one of {QUANTIZATIONS}. Received: quantize={quantize!r}"
        )
    version = arguments.optional_integer("version", version, low=0)
    folder, served = files.path_of(path), parse_endpoints(model, input_signature, endpoints)
    owners = {id(part): part for part in [model, *(each.function for each in served.values())]}
    layers = [part for part in owners.values() if isinstance(part, keras.Layer)]
    if version is not None:
        together.on_first_rank(_OP, lambda: publishing.check_is_new(folder, version))
    watches = together.on_every_rank(
        _OP, lambda: [between_steps.Watch(layer, "exported") for layer in layers]
    )
    averaging.check_model(model)
    own = dict.fromkeys(table for layer in layers for table in tables_of(layer))
    with progress.shown("Exporting", "rows"):
        progress.expect(2 * sum(int(table.stats().keys) for table in own), "rows")
        tables = {table: _frozen(table, quantize) for table in own}

    def write() -> None:
        module, named = _trace(layers, served, tables)
        with publishing.published(folder, version) as stage:
            tf.saved_model.save(module, stage, named)
            for watch in watches:
                watch.check()

    try:
        together.on_first_rank(_OP, write)
    finally:
        for frozen in tables.values():
            frozen.free()


def _frozen(table: TableCore, quantize: str | None) -> FrozenTable:
    """The table is read twice, in pieces, so that no copy of its rows is made but the result."""
    version = int(table.stats().version)
    keys = [keys for (keys,) in _gathered(table, version, 1)]
    served = together.on_every_rank(_OP, lambda: FrozenTable(table.config, keys, quantize))
    for piece in _gathered(table, version, 2):
        together.on_every_rank(_OP, functools.partial(served.put, *piece))
    initial = Table(table).lookup(served.rowless).numpy()
    together.on_every_rank(_OP, lambda: served.put(served.rowless, initial))
    return served


def _gathered(table: TableCore, version: int, count: int) -> Iterator[list[np.ndarray]]:
    """The first `count` of keys and rows, in pieces. Only rank 0 gets any."""
    pieces = table_state.pieces(table, _PIECE_BYTES, version=version, rows_only=True)
    more = table.config.is_save
    is_wanted = table.shards > 1 or together.rank_and_size()[0] == 0
    parts: list[np.ndarray] = []
    while more:
        piece = next(pieces, None) if is_wanted or not parts else None
        if piece is not None:
            parts = [np.asarray(piece["keys"]), arrays.values_of(piece)][:count]
        if piece is None or not is_wanted:
            parts = [array[:0] for array in parts]
        if more := any(together.all_gather(_OP, piece is not None)):
            yield (exchanges.gather_rows(table.name, *parts) if table.shards > 1 else parts)


def _trace(
    layers: list[keras.Layer], endpoints: Mapping[str, Endpoint], tables: Mapping[Any, FrozenTable]
) -> tuple[tf.Module, dict[str, Any]]:
    """What is to be saved, and its signatures."""
    module, named = tf.Module(), {}
    for name, endpoint in endpoints.items():
        function = _on_frozen_tables(endpoint, tables)
        setattr(module, name, function)
        named[name] = signatures.flat(function, endpoint.specs, endpoint.names)
        _check_stock(named[name].graph)
        named.setdefault("serving_default", named[name])
        if (padded := signatures.batchable(function, endpoint.specs, endpoint.names)) is not None:
            named[name + BATCHABLE] = padded
    module.weights = list({id(v): v for each in named.values() for v in each.variables}.values())
    # The vocabularies of Keras's own lookup layers.
    module.resources = [
        part
        for layer in layers
        for part in _trackables_of(layer)
        if isinstance(part, tf.saved_model.experimental.TrackableResource)
        and not isinstance(part, Table)
    ]
    return module, named


def _trackables_of(model: keras.Layer) -> list[Any]:
    """TensorFlow does not look into a layer's lists and dicts, so this starts from every layer."""
    found: dict[int, Any] = {}
    for layer in keras_internals.layers_of(model, keras.Layer):
        if id(layer) not in found:
            found |= {id(part): part for part in tf.train.TrackableView(layer).descendants()}
    return list(found.values())


def _on_frozen_tables(endpoint: Endpoint, tables: Mapping[Any, FrozenTable]) -> Any:
    @tf.function(input_signature=endpoint.specs)
    def serve(*inputs: Any) -> Any:
        with set_to(kernels.current, StockKernels(tables)):
            return endpoint(*inputs)

    return serve


def _check_stock(graph: tf.Graph) -> None:
    if custom := sorted(op for op in tf_internals.op_types(graph) if op.startswith("Mxrec")):
        raise ValueError(
            f"The model uses {', '.join(custom)}, which stock TensorFlow lacks. Use no method of "
            "`layer.table` but `lookup` and `contains` in a model that is exported, use "
            "embedding_bag in place of embedding_bag_with_indices, and wrap no lookup in a "
            "tf.function of its own."
        )
