"""A small click model with seeded batches, for the suites that save and resume."""

import keras
import numpy as np

import mxrec
from tests.helpers import whole_state

THRESHOLDS = {"access_threshold": 2, "eviction_threshold": 3}


def click_model(seed=0, table_arguments=None, **optimizer_arguments):
    keras.utils.set_random_seed(seed)
    more = table_arguments or {}
    users = mxrec.SparseEmbedding(4, optimizer=keras.optimizers.Adam(0.05), name="users", **more)
    tags = mxrec.SparseEmbedding(
        3,
        combiner="mean",
        optimizer=mxrec.optimizers.RowwiseAdagrad(0.1),
        padding_idx=0,
        name="tags",
        **more,
    )
    inputs = {
        "user": keras.Input((), dtype="int64", name="user"),
        "tag": keras.Input((3,), dtype="int64", name="tag"),
    }
    joined = keras.layers.Concatenate()([users(inputs["user"]), tags(inputs["tag"])])
    model = keras.Model(inputs, keras.layers.Dense(1, name="score")(joined))
    model.compile(keras.optimizers.Adam(0.05, **optimizer_arguments), "mse")
    return model


def batch(number, size=16):
    rng = np.random.default_rng(number)
    inputs = {"user": rng.integers(-40, 40, size) * 2**55, "tag": rng.integers(0, 30, (size, 3))}
    return inputs, rng.normal(size=(size, 1)).astype(np.float32)


def train(model, numbers):
    for number in numbers:
        model.train_on_batch(*batch(number))
        for name in ("users", "tags"):
            model.get_layer(name).table.evict()


def model_state(model):
    """Everything that the next step depends on."""
    tables = [layer for layer in model.layers if isinstance(layer, mxrec.SparseEmbedding)]
    return {
        "tables": [whole_state(layer) for layer in tables],
        "dense": model.get_layer("score").get_weights(),
        "optimizer": [variable.numpy() for variable in model.optimizer.variables],
    }
