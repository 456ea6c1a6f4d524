"""A click model in stock Keras, whose embeddings need no vocabulary."""

import sys
import time
from typing import Any

import keras
import tensorflow as tf

import mxrec


def build(dim: int = 32, **embedding_arguments: Any) -> keras.Model:
    """A compiled factorization model. Every `SparseEmbedding` also gets `embedding_arguments`."""
    # Ids go in as they are. Any int64 is a key, and gets a row of its own when first trained.
    inputs = {
        "user": keras.Input((), dtype="int64", name="user"),
        "item": keras.Input((), dtype="int64", name="item"),
        "tags": keras.Input((None,), dtype="int64", ragged=True, name="tags"),
    }

    def embed(feature: str, role: str, width: int, learning_rate: float) -> keras.KerasTensor:
        arguments = {
            # One row a sample, from a single id or from a bag of any size.
            "combiner": "mean",
            # A table has its own optimizer, which updates only the rows that a batch touches.
            # A rare key's gradients are tiny, and the default accumulator would drown them.
            "optimizer": keras.optimizers.Adagrad(learning_rate, initial_accumulator_value=1e-5),
            **embedding_arguments,
        }
        return mxrec.SparseEmbedding(width, name=f"{feature}_{role}", **arguments)(inputs[feature])

    biases = [embed(feature, "bias", 1, learning_rate=0.2) for feature in inputs]
    # The penalty keeps a key with few samples from memorising them.
    penalise = keras.layers.ActivityRegularization(l2=0.01)
    user, item, tags = (
        penalise(embed(feature, "factors", dim, learning_rate=0.1)) for feature in inputs
    )
    match = keras.layers.Dot(axes=1)([user, item + tags])
    click = keras.layers.Activation("sigmoid")(keras.layers.Add()([match, *biases]))

    model = keras.Model(inputs, click)
    # Each step of this optimizer makes the tables step. It trains any dense layers that you add.
    model.compile("adam", "binary_crossentropy", metrics=[keras.metrics.AUC(2000, name="auc")])
    return model


def train_and_report(
    training: tf.data.Dataset, held_out: tf.data.Dataset, *, samples: int, epochs: int
) -> None:
    """Each dataset gives batches of `(features, labels)`. `training` holds `samples` an epoch."""
    model = build()
    start = time.perf_counter()
    # A log file gets a line an epoch in place of the moving bar. The dataset shuffles itself.
    model.fit(training, epochs=epochs, verbose=1 if sys.stdout.isatty() else 2, shuffle=False)
    seconds = time.perf_counter() - start

    auc = model.evaluate(held_out, verbose=0, return_dict=True)["auc"]
    tables = [layer.table for layer in model.layers if isinstance(layer, mxrec.SparseEmbedding)]
    keys = sum(int(table.size()) for table in tables)
    print(f"Held-out AUC:     {auc:.4f}")
    print(f"Keys stored:      {keys:,} in {len(tables)} tables")
    print(
        f"Samples a second: {samples * epochs / seconds:,.0f} "
        f"(training: all {seconds:.1f} s of fit, with tracing and batching)"
    )
