"""A table's whole state as named arrays: the stored format described in docs/saving.md."""

import warnings
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mxrec import _internals
from mxrec._library import ops
from mxrec._table_config import TableConfig

FORMAT_VERSION = 1
NO_RATE = float("nan")

# The arrays that MxrecTableRestore takes.
_FIELDS = (
    "keys",
    "values",
    "optimizer_state",
    "optimizer",
    "counters",
    "held_entries",
    "held_loss_scales",
    "held_keys",
    "held_shares",
    "held_upstream",
)


def _rate_variable(config: TableConfig) -> keras.Variable | None:
    """The learning rate is state only where a callback can set it, and SavedModels need none."""
    rate = _internals.learning_rate_source(config.optimizer.source)
    return rate if isinstance(rate, keras.Variable) and not _internals.is_exporting() else None


def save(handle: tf.Tensor, config: TableConfig) -> dict[str, tf.Tensor]:
    if not config.is_save:
        return {}
    rate = _rate_variable(config)
    return {
        "format_version": tf.constant(FORMAT_VERSION, tf.int64),
        "learning_rate": tf.cast(NO_RATE if rate is None else rate.value, tf.float32),
        **ops.mxrec_table_save(handle)._asdict(),
    }


def restore(handle: tf.Tensor, config: TableConfig, saved: Mapping[str, Any]) -> None:
    if not config.is_save:
        return
    if tf.executing_eagerly():
        saved = _checked(config, saved)
    ops.mxrec_table_restore(handle, *(saved[name] for name in _FIELDS))
    rate = _rate_variable(config)
    if rate is not None and "learning_rate" in saved:
        saved_rate = tf.cast(saved["learning_rate"], rate.dtype)
        rate.assign(tf.where(tf.math.is_nan(saved_rate), rate.value, saved_rate))


def _checked(config: TableConfig, store: Mapping[str, Any]) -> dict[str, Any]:
    def read(name: str) -> Any:
        try:
            return store[name]
        except KeyError:
            raise ValueError(
                f"The saved weights hold no '{name}' for table '{config.name}'. They come from "
                "another model, or from a layer with is_save=False; use the same setting here."
            ) from None

    version = int(read("format_version"))
    if version != FORMAT_VERSION:
        raise ValueError(
            f"Table '{config.name}' was saved in format version {version}, but this mxrec reads "
            f"version {FORMAT_VERSION}. Upgrade mxrec."
        )
    saved = {name: read(name) for name in (*_FIELDS, "learning_rate")}
    if tuple(saved["values"].shape[1:]) != (config.dim,):
        raise ValueError(
            f"Table '{config.name}' has dim={config.dim}, but the saved rows have shape "
            f"{tuple(saved['values'].shape)}. Create the layer with the saved dim."
        )
    rule = np.asarray(saved["optimizer"]).tobytes().decode(errors="replace")
    if rule != config.optimizer.rule:
        del saved["learning_rate"]
        warnings.warn(
            f"Table '{config.name}' uses {config.optimizer.rule}, but was saved with {rule}. Its "
            "rows are restored, and its optimizer starts afresh.",
            stacklevel=2,
        )
    return saved
