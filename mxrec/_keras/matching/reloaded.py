"""Guards `keras.layers.TFSMLayer`, whose weights include a table's anchor but not its rows."""

import hashlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mxrec._keras.table_weights import TICKET_SIZE


class _ExportedAnchor(keras.Variable):
    """An anchor that reads as a digest of its export, so it can refuse another export's weights."""

    digest: np.ndarray

    def numpy(self, *_: Any, **__: Any) -> np.ndarray:
        return self.digest.copy()

    __array__ = numpy

    def assign(self, value: Any) -> Any:
        # Files from before release 0.3 have zeros here.
        if np.any(value) and not np.array_equal(value, self.numpy()):
            raise ValueError(
                f"'{self.name}' only stands for the rows of an exported table, and cannot take "
                "those of another export. Make a new TFSMLayer from that export."
            )
        return self.value


def mark_anchors(stock: Callable[..., Any], self: Any, *arguments: Any, **keywords: Any) -> None:
    """Turns a new TFSMLayer's anchors into `_ExportedAnchor`s.

    Otherwise `set_weights` from another export would change the dense weights but not the rows.
    """
    stock(self, *arguments, **keywords)
    for weight in self.weights:
        if weight.name.endswith("anchor:0") and tuple(weight.shape) == (TICKET_SIZE,):
            # The index has a checksum of every saved array.
            with tf.io.gfile.GFile(f"{self.filepath}/variables/variables.index", "rb") as file:
                digest = np.frombuffer(hashlib.sha256(file.read()).digest(), np.uint8)
            weight.__class__ = _ExportedAnchor
            weight.digest = np.resize(digest, TICKET_SIZE).astype(np.float32)
