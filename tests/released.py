"""The models behind fixtures/release_0_1, and the program that wrote them under mxrec 0.1.0."""

import json
import pickle
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import mxrec


def collection_model(seed):
    keras.utils.set_random_seed(seed)
    items = mxrec.SparseEmbedding(2, combiner="mean", optimizer="adagrad", name="items")
    users = mxrec.SparseEmbedding(2, optimizer=keras.optimizers.Adam(0.05), name="users")
    inputs = {
        "user": keras.Input((), dtype="int64", name="user"),
        "item": keras.Input((), dtype="int64", name="item"),
        "history": keras.Input((3,), dtype="int64", name="history"),
    }
    features = {"user": users, "item": items, "history": items}
    joined = mxrec.SparseEmbeddingCollection(features, concatenate=True, name="features")(inputs)
    hidden = keras.layers.Dense(2, "tanh", name="hidden")(joined)
    model = keras.Model(inputs, keras.layers.Dense(1, name="score")(hidden))
    model.compile(keras.optimizers.Adam(0.05), "mse")
    return model


def masked_model(seed):
    keras.utils.set_random_seed(seed)
    history = keras.Input((3,), dtype="int64", name="history")
    rows = mxrec.SparseEmbedding(2, optimizer=keras.optimizers.SGD(0.5), padding_idx=0)(history)
    pooled = keras.layers.GlobalAveragePooling1D()(rows)
    model = keras.Model({"history": history}, keras.layers.Dense(1)(pooled))
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


def batch(model, number):
    rng = np.random.default_rng(number)
    inputs = {
        "user": rng.integers(-6, 6, 8) * 2**55,
        "item": rng.integers(0, 12, 8),
        "history": rng.integers(0, 12, (8, 3)),
    }
    return {name: inputs[name] for name in model.input}, rng.normal(size=(8, 1))


def train(model, numbers):
    for number in numbers:
        model.train_on_batch(*batch(model, number))


def reads(model):
    return model(batch(model, 0)[0]).numpy().astype(float).round(7).tolist()


def parts():
    """Objects that a pickle finds by their class's module, and not by Keras's registry."""
    layer = mxrec.SparseEmbedding(2, optimizer=mxrec.optimizers.RowwiseAdagrad(0.5), name="items")
    layer.table.assign([7], [[1.0, 2.0]])
    return [
        layer,
        mxrec.SparseEmbeddingCollection({"item": layer}),
        mxrec.FeatureSpec("item", access_threshold=3),
        mxrec.callbacks.Distributed(),
        mxrec.profiler.BatchCounter(),
    ]


def write(folder):
    folder.mkdir()
    expected = {}
    for name, model in {"collection": collection_model(0), "masked": masked_model(0)}.items():
        train(model, range(3))
        model.save(folder / f"{name}.keras")
        model.save_weights(folder / f"{name}.weights.h5")
        if name == "masked":
            model.save(folder / f"{name}.h5")
        tf.train.Checkpoint(model=model).write(str(folder / name))
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(model.get_weights()))
        model.export(folder / f"{name}_export", verbose=False)
        expected[name] = reads(model)
        train(model, range(3, 5))
        expected[f"{name} trained on"] = reads(model)

    model = collection_model(0)
    for number in range(3):
        train(model, [number])
        model.get_layer("features").features["item"].table.remove([number, number + 5])
        mxrec.save_checkpoint(model, folder / "deltas", delta=True)
        expected[f"step {number + 1}"] = reads(model)
    train(model, range(3, 5))
    expected["deltas trained on"] = reads(model)
    (folder / "parts.pickle").write_bytes(pickle.dumps(parts()))
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
