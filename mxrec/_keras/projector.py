"""Shows a sample of each table in TensorBoard's projector."""

import io
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from google.protobuf import text_format

from mxrec._base import arguments
from mxrec._checkpoint import arrays
from mxrec._comm import together
from mxrec._keras.anchor import tables_of
from mxrec._table import table_state
from mxrec._table.core import TableCore
from mxrec._table.table import Table

_FOLDER = "mxrec_projector"


def log_embeddings(stock: Callable[..., None], self: Any, epoch: int) -> None:
    """With `embeddings_freq`, Keras shows only its own layers, and saves all weights to do so."""
    tables = tables_of(self.model)
    if not tables or any(isinstance(x, keras.layers.Embedding) for x in self.model.layers):
        stock(self, epoch)
    if not tables or together.rank_and_size()[0] > 0:
        return
    from tensorboard.plugins import projector

    path = f"{self._log_write_dir}/projector_config.pbtxt"
    with tf.io.gfile.GFile(path) as file:
        earlier = text_format.Parse(file.read(), projector.ProjectorConfig()).embeddings
    config = projector.ProjectorConfig()
    config.embeddings.extend(x for x in earlier if not x.tensor_path.startswith(_FOLDER))
    tf.io.gfile.makedirs(f"{self._log_write_dir}/{_FOLDER}")
    for number, name in enumerate(arguments.told_apart([table.name for table in tables])):
        keys, rows = (each.numpy() for each in Table(tables[number]).sample())
        if len(keys):
            entry = config.embeddings.add(tensor_name=name, tensor_shape=rows.shape)
            entry.tensor_path = f"{_FOLDER}/{number}-rows.tsv"
            entry.metadata_path = f"{_FOLDER}/{number}-labels.tsv"
            np.savetxt(text := io.StringIO(), rows, "%.9g", "\t")
            _write(f"{self._log_write_dir}/{entry.tensor_path}", text.getvalue())
            _write(f"{self._log_write_dir}/{entry.metadata_path}", _labels(tables[number], keys))
    _write(path, text_format.MessageToString(config))


def _write(path: str, text: str) -> None:
    with tf.io.gfile.GFile(path, "w") as file:
        file.write(text)


def _labels(table: TableCore, keys: np.ndarray) -> str:
    labels = {key: str(key) for key in keys.tolist()}
    for piece in table_state.pieces(table) if table.config.storage.keep_strings else ():
        strings = (
            arrays.strings_of({name: piece[name].numpy() for name in arrays.STRING_FIELDS}) or {}
        )
        for key in labels.keys() & strings.keys():
            # The projector splits at tabs and line ends, and passes over a blank line.
            text = arrays.as_text(strings[key]) or ""
            labels[key] = text if text.strip() and text.isprintable() else repr(text)
    return "".join(f"{label}\n" for label in labels.values())
