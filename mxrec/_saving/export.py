"""`export_model`."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mxrec._comm import together
from mxrec._saving import between_steps, publishing
from mxrec._table import exchanges
from mxrec._table.serving import QUANTIZATIONS, ServingTable, replacing
from mxrec._table.table import Table
from mxrec._tf import files
from mxrec._training import averaging
from mxrec._training.anchor import tables_of

_SIGNATURES = "serve", "serving_default"


def export_model(
    model: keras.Model,
    path: str | os.PathLike[str],
    *,
    input_signature: Any = None,
    quantize: str | None = None,
) -> None:
    """Writes a SavedModel of stock TensorFlow ops, which serves without mxrec.

    Its function `serve` takes what the model takes. Its signatures `serve` and `serving_default`
    take dense tensors only: a ragged input `x` is `x_values` and `x_row_splits`, and a sparse one
    `x_indices`, `x_values` and `x_dense_shape`. Under mpirun every rank calls this, and rank 0
    gathers the tables and writes. An export that fails leaves an earlier one at `path` as it was.

    Args:
        model: A built model.
        path: A folder, local or on any file system that TensorFlow has.
        input_signature: A list with an entry for each argument of the model: a `tf.TypeSpec`,
            `keras.InputSpec` or Keras tensor, or a structure of them. Defaults to the inputs of
            a functional or Sequential model.
        quantize: `"float16"`, or `"int8"` with a scale and offset for each row.
    """
    if quantize not in QUANTIZATIONS:
        raise ValueError(
            f"`quantize` must be one of {QUANTIZATIONS}. Received: quantize={quantize!r}"
        )
    folder, specs = files.path_of(path), _input_specs(model, input_signature)
    watch = together.on_every_rank("export_model", lambda: between_steps.Watch(model, "exported"))
    averaging.check_model(model)
    tables = {table: _for_serving(table, quantize) for table in tables_of(model)}

    def write() -> None:
        module, signature = _trace(model, specs, tables)
        with publishing.staged(folder) as stage:
            tf.saved_model.save(module, stage, dict.fromkeys(_SIGNATURES, signature))
            watch.check()

    together.on_first_rank("export_model", write)


def _for_serving(table: Table, quantize: str | None) -> ServingTable:
    config = table._config
    keys, values = np.zeros(0, np.int64), np.zeros((0, config.dim), np.float32)
    if config.is_save:
        # A memory view copies nothing.
        keys, values = (np.asarray(memoryview(tensor)) for tensor in table.export())
    if table._shards > 1:
        keys, values = exchanges.gather_rows(config.name, keys, values)
    initial = table.lookup(np.array(config.padding_keys, np.int64)).numpy()
    return ServingTable(config, keys, values, initial, quantize)


def _input_specs(model: keras.Model, given: Any) -> list[Any]:
    if given is None:
        inputs = getattr(model, "inputs", None)
        if not inputs:
            raise ValueError(
                f"Model '{model.name}' does not declare its inputs. Pass `input_signature`, such "
                "as [tf.TensorSpec([None], tf.int64)]."
            )
        given = [inputs[0] if isinstance(model, keras.Sequential) else model.input]
    return keras.tree.map_structure(_spec, list(given) if isinstance(given, Sequence) else [given])


def _spec(given: Any) -> tf.TypeSpec:
    if isinstance(given, tf.TypeSpec):
        return given
    if not isinstance(given, keras.KerasTensor | keras.InputSpec) or given.dtype is None:
        raise TypeError(
            "`input_signature` must hold TensorFlow specs, Keras tensors, or keras.InputSpec "
            f"objects with a dtype. Received: {given!r}"
        )
    if getattr(given, "ragged", False):
        return tf.RaggedTensorSpec(
            given.shape, given.dtype, given.ragged_rank, given.row_splits_dtype or tf.int64
        )
    if getattr(given, "sparse", False):
        return tf.SparseTensorSpec(given.shape, given.dtype)
    return tf.TensorSpec(given.shape, given.dtype, given.name)


def _leaves(structure: Any, keys: tuple[str, ...] = ()) -> list[tuple[tuple[str, ...], Any]]:
    """Each leaf with the dict keys above it. Like `tf.nest`, it sorts even an OrderedDict."""
    if isinstance(structure, Mapping):
        return [x for key in sorted(structure) for x in _leaves(structure[key], (*keys, str(key)))]
    if isinstance(structure, list | tuple):
        return [leaf for part in structure for leaf in _leaves(part, keys)]
    return [(keys, structure)]


def _names(structure: Any, stem: str) -> list[str]:
    """A name for each dense tensor of a structure, in the order of `tf.nest.flatten`."""
    names = []
    for place, (keys, leaf) in enumerate(_leaves(structure)):
        given = getattr(leaf, "name", None) if isinstance(leaf, tf.TensorSpec) else None
        name = re.sub(r"\W", "_", "_".join(keys) or given or f"{stem}_{place}", flags=re.ASCII)
        parts = [""]
        if isinstance(leaf, tf.SparseTensor | tf.SparseTensorSpec):
            parts = ["_indices", "_values", "_dense_shape"]
        elif isinstance(leaf, tf.RaggedTensor | tf.RaggedTensorSpec):
            parts = [
                "_values",
                "_row_splits",
                *(f"_row_splits_{i}" for i in range(1, leaf.ragged_rank)),
            ]
        names += [name + part for part in parts]
    return [f"{name}_{i}" if names.count(name) > 1 else name for i, name in enumerate(names)]


def _trace(
    model: keras.Model, specs: list[Any], tables: Mapping[Any, ServingTable]
) -> tuple[tf.Module, Any]:
    """What is to be saved, and its signature."""

    @tf.function(input_signature=specs)
    def serve(*inputs: Any) -> Any:
        with replacing(tables):
            return model(*inputs, training=False)

    def flat(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = serve(*tf.nest.pack_sequence_as(specs, list(tensors), expand_composites=True))
        dense = tf.nest.flatten(outputs, expand_composites=True)
        return dict(zip(_names(outputs, "output"), dense, strict=True))

    dense_specs = tf.nest.flatten(specs, expand_composites=True)
    named = map(tf.TensorSpec.from_spec, dense_specs, _names(specs, "input"))
    signature = tf.function(flat, autograph=False).get_concrete_function(*named)
    _check_stock(signature.graph.as_graph_def())

    module = tf.Module()
    module.serve = serve
    module.weights = list(signature.variables)
    # The vocabularies of Keras's own lookup layers.
    module.resources = [
        part
        for part in tf.train.TrackableView(model).descendants()
        if isinstance(part, tf.saved_model.experimental.TrackableResource)
        and not isinstance(part, Table)
    ]
    return module, signature


def _check_stock(graph: Any) -> None:
    nodes = [
        *graph.node,
        *(node for function in graph.library.function for node in function.node_def),
    ]
    if custom := sorted({node.op for node in nodes if node.op.startswith("Mxrec")}):
        raise ValueError(
            f"The model uses {', '.join(custom)}, which stock TensorFlow lacks. Use no method of "
            "`layer.table` but `lookup` and `contains` in a model that is exported, and wrap no "
            "lookup in a tf.function of its own."
        )
