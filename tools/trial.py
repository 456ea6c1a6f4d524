"""Trains, saves and exports with an installed mxrec. It writes into the current folder."""

import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import mxrec
from mxrec._tf import library

_STOCK_SERVER = """
import sys
sys.modules["mxrec"] = None
import numpy as np, tensorflow as tf
served = tf.saved_model.load("served")
np.testing.assert_allclose(served.serve(np.load("ids.npy")), np.load("scores.npy"), atol=1e-5)
"""


def new_model() -> keras.Model:
    ids = keras.Input((3,), dtype="int64")
    items = mxrec.SparseEmbedding(8, combiner="mean", optimizer=keras.optimizers.Adagrad(0.5))
    on_disk = mxrec.SparseEmbedding(
        8,
        combiner="sum",
        row_dtype="bfloat16",
        host_vocabulary_size=50,
        ssd_vocabulary_size=1000,
        ssd_data_path="rows/on/disk",
    )
    pooled = keras.layers.Concatenate()([items(ids), on_disk(ids)])
    model = keras.Model(ids, keras.layers.Dense(1, "sigmoid")(pooled))
    model.compile(keras.optimizers.Adam(0.05), "binary_crossentropy")
    return model


def train_save_and_export() -> None:
    random = np.random.default_rng(0)
    keys = random.integers(-(2**62), 2**62, 200)
    chosen = random.integers(0, len(keys), (2048, 3))
    ids, labels = keys[chosen], (chosen % 2).sum(axis=1) >= 2

    model = new_model()
    for _ in range(2):
        model.fit(ids, labels, batch_size=128, epochs=3, verbose=0)
        mxrec.save_checkpoint(model, "checkpoints", delta=True)
    scores = model(ids).numpy()
    assert np.mean((scores[:, 0] > 0.5) == labels) > 0.95

    restored = new_model()
    mxrec.restore_checkpoint(restored, "checkpoints")
    np.testing.assert_array_equal(restored(ids), scores)

    model.save("model.keras")
    np.testing.assert_array_equal(keras.saving.load_model("model.keras")(ids), scores)

    model.export("with_ops", verbose=False)
    exported = tf.saved_model.load("with_ops")
    np.testing.assert_allclose(exported.serve(ids), scores, atol=1e-5)

    mxrec.export_model(model, "served")
    np.save("ids.npy", ids)
    np.save("scores.npy", scores)
    subprocess.run([sys.executable, "-I", "-c", _STOCK_SERVER], check=True)


def pool_and_fail() -> None:
    """An error is worded and thrown by C++'s runtime, of which the wheel holds a part."""
    matrix = np.arange(12, dtype=np.float32).reshape(3, 4)
    pooled = mxrec.embedding_bag(matrix, [[0, 2]], mode="sum")
    np.testing.assert_array_equal(pooled, [matrix[0] + matrix[2]])
    try:
        mxrec.embedding_bag(matrix, [[0, 1234]])
    except tf.errors.InvalidArgumentError as error:
        assert "is 1234, but weight has 3 rows" in error.message, error.message
    else:
        raise AssertionError("An index out of range was accepted.")


if __name__ == "__main__":
    assert Path(library.PATH).is_relative_to(sys.prefix), f"{library.PATH} is not installed here."
    keras.utils.set_random_seed(0)
    train_save_and_export()
    pool_and_fail()
