"""A small model, and a process that trains, saves and prunes it until its input ends."""

import itertools
import select
import sys

import keras
import numpy as np

import mxrec


def new_model(**arguments):
    inputs = [keras.Input((), dtype="int64") for _ in range(2)]
    found = [
        mxrec.SparseEmbedding(2, name=name, optimizer="adam", **arguments)(ids)
        for name, ids in zip(("users", "items"), inputs, strict=True)
    ]
    model = keras.Model(inputs, keras.layers.Dense(1)(keras.ops.concatenate(found, 1)))
    model.compile("adam", "mse", run_eagerly=True)
    return model


def tables(model):
    return [model.get_layer(name) for name in ("users", "items")]


def train(model, rng):
    model.train_on_batch(list(rng.integers(0, 100, (2, 30))), rng.random(30))


def answers(model):
    """Each table's rows, and the predictions."""
    ids = np.arange(100)
    return [*(layer(ids) for layer in tables(model)), model([ids, ids])]


def main(folder):
    model, rng = new_model(), np.random.default_rng(0)
    for step in itertools.count(1):
        train(model, rng)
        tables(model)[0].table.remove(rng.integers(0, 100, 5))
        np.savez(f"{folder}/{step}.npz", *answers(model))
        mxrec.save_checkpoint(model, f"{folder}/saves", delta=step % 6 > 0, max_to_keep=1)
        if step == 1:
            print("saved", flush=True)
        if select.select([sys.stdin], [], [], 0)[0]:
            return


if __name__ == "__main__":
    main(sys.argv[1])
