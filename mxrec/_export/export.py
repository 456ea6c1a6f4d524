"""`export_model`."""

import os
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from mxrec._base import arguments, progress
from mxrec._checkpoint import files
from mxrec._comm import together
from mxrec._export import publishing, signatures
from mxrec._export.endpoints import BATCHABLE, Endpoint
from mxrec._export.endpoints import parse as parse_endpoints
from mxrec._export.frozen import QUANTIZATIONS
from mxrec._export.gathering import OP
from mxrec._export.live import LiveTables
from mxrec._export.stock import StockTables
from mxrec._keras.anchor import tables_of
from mxrec._keras.saving import between_steps, lineage
from mxrec._keras.training import averaging
from mxrec._table.table import Table
from mxrec._tf import keras_internals


def export_model(
    model: keras.Model,
    path: str | os.PathLike[str],
    *,
    input_signature: Any = None,
    quantize: str | None = None,
    version: int | None = None,
    endpoints: Mapping[str, Any] | None = None,
    live: bool = False,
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
        live: Keeps mxrec's own tables in place of stock ops. Only `mxrec serve` loads such an
            export, and with `--follow` it takes up the checkpoints of `model` as they are saved.

    Raises:
        tf.errors.AlreadyExistsError: If `path` has that version.
    """
    if quantize not in QUANTIZATIONS:
        raise ValueError(
            f"`quantize` must be one of {QUANTIZATIONS}. Received: quantize={quantize!r}"
        )
    if arguments.boolean("live", live) and quantize:
        raise ValueError(
            "A live export keeps rows as its checkpoints do, so it takes no `quantize`. For "
            "smaller rows, give the layer row_dtype='bfloat16'."
        )
    version = arguments.optional_integer("version", version, low=0)
    folder, served = files.path_of(path), parse_endpoints(model, input_signature, endpoints)
    owners = {id(part): part for part in [model, *(each.function for each in served.values())]}
    layers = [part for part in owners.values() if isinstance(part, keras.Layer)]
    if version is not None:
        together.on_first_rank(OP, lambda: publishing.check_is_new(folder, version))
    watches = together.on_every_rank(
        OP, lambda: [between_steps.Watch(layer, "exported") for layer in layers]
    )
    averaging.check_model(model)
    own = list(dict.fromkeys(table for layer in layers for table in tables_of(layer)))

    def write() -> None:
        try:
            if together.rank_and_size()[0] == 0:
                module, named = _trace(layers, served, tables)
                with publishing.published(folder, version) as stage:
                    tables.write(stage, module, lineage.step_of(model), served)
                    tf.saved_model.save(module, stage, named)
                    for watch in watches:
                        watch.check()
        finally:
            tables.contribute()
            tables.free()

    with progress.shown("Exporting", "rows"):
        progress.expect((1 if live else 2) * sum(int(table.stats().keys) for table in own), "rows")
        tables = LiveTables(model, own) if live else StockTables(own, quantize)
        together.on_every_rank(OP, write)


def _trace(
    layers: list[keras.Layer], endpoints: Mapping[str, Endpoint], tables: LiveTables | StockTables
) -> tuple[tf.Module, dict[str, Any]]:
    """What is to be saved, and its signatures."""
    module, named = tf.Module(), {}
    for name, endpoint in endpoints.items():
        function = endpoint.traced_on(tables.kernels)
        setattr(module, name, function)
        named[name] = signatures.flat(function, endpoint.specs, endpoint.names)
        if custom := tables.custom_parts(named[name]):
            raise ValueError(
                f"The model uses {', '.join(custom)}, which this export cannot hold. Use no method "
                "of `layer.table` but `lookup`, `contains`, `top_k` and `export` in a model that "
                "is exported, use embedding_bag in place of embedding_bag_with_indices, and call "
                "no concrete or loaded function that looks ids up."
            )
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
