"""The model behind fixtures/release_0_2, and the program that wrote that folder under mxrec 0.2.0.

It was run once alone, and once more on two ranks.
"""

import json
import pickle
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import mxrec

# The model is saved in the middle of an accumulation.
SAVED, TRAINED_ON = range(5), range(5, 8)


def new_model(seed, accumulation=2, **options):
    """`users` is given no optimizer, which in 0.2 meant Adam at 0.001 whatever the model's was."""
    keras.utils.set_random_seed(seed)
    following = keras.optimizers.Adagrad(mxrec.optimizers.ModelLearningRate(100.0), clipnorm=0.05)
    features = {
        "user": mxrec.SparseEmbedding(2, name="users"),
        "history": mxrec.SparseEmbedding(
            2,
            combiner="mean",
            optimizer=following,
            embeddings_regularizer=keras.regularizers.L2(0.01),
            embeddings_constraint=keras.constraints.MaxNorm(0.06, axis=1),
            mask_zero=True,
            name="items",
            **options,
        ),
        "word": mxrec.SparseEmbedding(
            2,
            optimizer=keras.optimizers.AdamW(0.05, weight_decay=0.1),
            row_dtype="bfloat16",
            keep_strings=True,
            when_full="lfu",
            host_vocabulary_size=64,
            access_threshold=2,
            name="words",
            **options,
        ),
    }
    inputs = {
        "user": keras.Input((), dtype="int64", name="user"),
        "history": keras.Input((3,), dtype="int64", name="history"),
        "word": keras.Input((), dtype="string", name="word"),
    }
    joined = mxrec.SparseEmbeddingCollection(features, concatenate=True, name="features")(inputs)
    hidden = keras.layers.Dense(2, "tanh", name="hidden")(joined)
    model = keras.Model(inputs, keras.layers.Dense(1, name="score")(hidden))
    optimizer = keras.optimizers.Adam(gradient_accumulation_steps=accumulation)
    model.compile(mxrec.distributed.DistributedOptimizer(optimizer), "mse")
    return model


def batch(number):
    rng = np.random.default_rng(number)
    inputs = {
        "user": rng.integers(-6, 6, 8) * 2**55,
        "history": rng.integers(0, 12, (8, 3)),
        "word": [f"wörd {i}" for i in rng.integers(0, 9, 8)],
    }
    return {name: tf.constant(ids) for name, ids in inputs.items()}, rng.normal(size=(8, 1))


def train(model, numbers):
    for number in numbers:
        model.train_on_batch(*batch(number))


def reads(model):
    return model(batch(0)[0]).numpy().astype(float).round(8).tolist()


def write(folder):
    folder.mkdir()
    model = new_model(0)
    train(model, SAVED[:2])
    mxrec.save_checkpoint(model, folder / "checkpoints")
    cursor = list(mxrec.read_changes(folder / "checkpoints"))[-1].cursor
    train(model, SAVED[2:])
    mxrec.save_checkpoint(model, folder / "checkpoints", delta=True)
    model.save(folder / "model.keras")
    model.save_weights(folder / "model.weights.h5")
    tf.train.Checkpoint(model=model).write(str(folder / "tensorflow"))
    (folder / "weights.pickle").write_bytes(pickle.dumps(model.get_weights()))
    (folder / "model.pickle").write_bytes(pickle.dumps(model))
    model.export(folder / "export", verbose=False)
    changed = mxrec.read_changes(folder / "checkpoints", since=cursor, tables=["users"])
    expected = {"cursor": cursor, "changed": sorted(k for c in changed for k in c.keys.tolist())}
    expected["saved"] = reads(model)
    train(model, TRAINED_ON)
    expected["trained on"] = reads(model)
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


def write_shards(folder):
    model = new_model(0, accumulation=None)
    train(model, SAVED)
    mxrec.save_checkpoint(model, folder / "shards")
    expected = reads(model)
    if mxrec.distributed.rank_and_size()[0] == 0:
        (folder / "shards.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    mxrec.init()
    (write if mxrec.distributed.rank_and_size()[1] == 1 else write_shards)(Path(sys.argv[1]))
