"""One model, with its tables wherever a test wants them."""

import keras
import numpy as np

import mxrec
from tests.helpers import assert_close, whole_state


def model_on(user="gpu", items=None, table_settings=None, optimizer=None, **arguments):
    keras.utils.set_random_seed(1)
    settings = table_settings or {}
    layers = {
        "user_id": mxrec.SparseEmbedding(
            3,
            placement=user,
            optimizer=keras.optimizers.Adam(0.05, epsilon=1e-3, **settings),
            name="user",
            seed=1,
            **arguments,
        ),
        "item_ids": mxrec.SparseEmbedding(
            8,
            placement=items or user,
            combiner="mean",
            optimizer=mxrec.optimizers.RowwiseAdagrad(0.1, **settings),
            padding_idx=0,
            name="items",
            seed=2,
        ),
    }
    inputs = {
        "user_id": keras.Input((), dtype="int64", name="user_id"),
        "item_ids": keras.Input((4,), dtype="int64", name="item_ids"),
    }
    joined = mxrec.SparseEmbeddingCollection(layers, concatenate=True, name="tables")(inputs)
    model = keras.Model(inputs, keras.layers.Dense(1, name="head")(joined))
    model.compile(optimizer or keras.optimizers.SGD(0.1), "mse")
    return model


def batch(seed, size=16):
    rng = np.random.default_rng(seed)
    ids = {"user_id": rng.integers(-20, 20, size), "item_ids": rng.integers(0, 60, (size, 4))}
    return {name: x * 2**40 for name, x in ids.items()}, rng.normal(size=(size, 1)).astype("f4")


def train(model, seeds):
    for seed in seeds:
        model.train_on_batch(*batch(seed))
    return model


def assert_same_table(actual, expected, tolerance=1e-5):
    ours, theirs = whole_state(actual), whole_state(expected)
    assert len(theirs["keys"]) > 0
    for name in "values", "optimizer_state", "held_upstream":
        assert_close(ours.pop(name), theirs.pop(name), tolerance)
    # No two tables give their gradients the same codes.
    del ours["held_entries"], theirs["held_entries"]
    np.testing.assert_equal(ours, theirs)


def layers_of(model):
    by_name = {layer.name: layer for layer in model._flatten_layers()}
    return by_name["user"], by_name["items"]


def assert_same_model(actual, expected, tolerance=1e-5):
    for ours, theirs in zip(layers_of(actual), layers_of(expected), strict=True):
        assert_same_table(ours, theirs, tolerance)
    assert_close(actual(batch(99)[0]), expected(batch(99)[0]), 1e-5)
