"""A click model in stock Keras, whose embeddings need no vocabulary."""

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

    def table(name: str, width: int, learning_rate: float) -> mxrec.SparseEmbedding:
        arguments = {
            # One row a sample, from a single id or from a bag of any size.
            "combiner": "mean",
            # A table has its own optimizer, which updates only the rows that a batch touches.
            # A rare key's gradients are tiny, and the default accumulator would drown them.
            "optimizer": keras.optimizers.Adagrad(learning_rate, initial_accumulator_value=1e-5),
            **embedding_arguments,
        }
        return mxrec.SparseEmbedding(width, name=name, **arguments)

    # A collection looks all of its features up with one op. A table also works as a layer alone.
    tables = {f"{f}_bias": table(f"{f}_bias", 1, learning_rate=0.2) for f in inputs}
    tables |= {f: table(f"{f}_factors", dim, learning_rate=0.1) for f in inputs}
    ids = inputs | {f"{feature}_bias": inputs[feature] for feature in inputs}
    rows = mxrec.SparseEmbeddingCollection(tables, name="embeddings")(ids)

    biases = [rows[f"{feature}_bias"] for feature in inputs]
    # The penalty keeps a key with few samples from memorising them.
    penalise = keras.layers.ActivityRegularization(l2=0.01)
    user, item, tags = (penalise(rows[feature]) for feature in inputs)
    match = keras.layers.Dot(axes=1)([user, item + tags])
    click = keras.layers.Activation("sigmoid")(keras.layers.Add()([match, *biases]))

    model = keras.Model(inputs, click)
    # Each step of this optimizer makes the tables step. It trains any dense layers that you add.
    # Like everything from mxrec.distributed, its wrapper does nothing outside mpirun.
    optimizer = mxrec.distributed.DistributedOptimizer("adam")
    model.compile(optimizer, "binary_crossentropy", metrics=[keras.metrics.AUC(2000, name="auc")])
    return model


def train(
    model: keras.Model,
    training: tf.data.Dataset,
    held_out: tf.data.Dataset,
    epochs: int,
    verbose: int,
) -> tuple[float, float]:
    """Returns the held-out AUC and the seconds of training.

    Each dataset gives this rank's batches of `(features, labels)`.
    """
    training, held_out = mxrec.distributed.join(training), mxrec.distributed.join(held_out)
    callbacks = [mxrec.callbacks.Distributed()]
    start = time.perf_counter()
    # The dataset shuffles itself.
    model.fit(training, epochs=epochs, verbose=verbose, shuffle=False, callbacks=callbacks)
    seconds = time.perf_counter() - start
    return model.evaluate(held_out, verbose=0, callbacks=callbacks, return_dict=True)[
        "auc"
    ], seconds


def tables_of(model: keras.Model) -> list[Any]:
    return [layer.table for layer in model.get_layer("embeddings").features.values()]
