"""Retrieval: two towers with Keras RS, exported as an index from user strings to item strings.

pip install keras-rs==0.4.0
python examples/retrieval.py [--users 2000]
"""

import argparse
import tempfile
from typing import Any

import keras
import keras_rs
import numpy as np
import tensorflow as tf

import mxrec

GENRES, TOP = ["blues", "disco", "folk", "funk", "jazz", "metal", "opera", "punk", "soul"], 10


def make_plays(users: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns who played what, 40 times a user. Each user mostly keeps to one genre."""
    random = np.random.default_rng(0)
    tracks, samples = max(TOP, users // 20), users * 40
    user = random.integers(users, size=samples)
    genre = np.where(random.random(samples) < 0.9, user, random.permutation(user)) % len(GENRES)
    popularity = 1 / np.arange(1, tracks + 1)
    track = random.choice(tracks, samples, p=popularity / popularity.sum())
    return (
        np.array([f"{GENRES[n % len(GENRES)]}-fan-{n}" for n in user], object),
        np.array([f"{GENRES[g]}-track-{n}" for g, n in zip(genre, track, strict=True)], object),
    )


def build_tower(name: str, dim: int = 16) -> keras.Model:
    # A key is a string's hash. With `keep_strings`, the table can give the strings back.
    table = mxrec.SparseEmbedding(
        dim, optimizer=keras.optimizers.Adam(0.02), keep_strings=True, name=name
    )
    ids = keras.Input((), dtype="string")
    return keras.Model(ids, keras.layers.Dense(dim)(table(ids)), name=f"{name}_tower")


class TwoTowers(keras.Model):
    """Learns to tell each user's item from the other items of the batch."""

    def __init__(self) -> None:
        super().__init__()
        self.user_tower, self.item_tower = build_tower("users"), build_tower("items")
        # Popular items are negatives more often, and would be punished for it.
        self.correct = keras_rs.layers.SamplingProbabilityCorrection()

    def call(self, batch: dict[str, tf.Tensor]) -> tf.Tensor:
        users, items = self.user_tower(batch["user"]), self.item_tower(batch["item"])
        return self.correct(users @ keras.ops.transpose(items), batch["share"])

    def compute_loss(self, x: Any, y: Any, y_pred: tf.Tensor, *_: Any, **__: Any) -> tf.Tensor:
        return -keras.ops.mean(tf.linalg.diag_part(keras.ops.log_softmax(y_pred)))


class Index(keras.Model):
    """Gives each user the strings of the best items."""

    def __init__(self, model: TwoTowers) -> None:
        super().__init__()
        # The table is the catalogue: it knows every item that was trained.
        self.items, _ = model.item_tower.get_layer("items").table.export(strings=True)
        self.user_tower = model.user_tower
        # Keras RS holds ids as int32, so it finds places in the catalogue.
        self.search = keras_rs.layers.BruteForceRetrieval(
            model.item_tower(self.items), k=TOP, return_scores=False
        )

    def call(self, users: tf.Tensor) -> tf.Tensor:
        return tf.gather(self.items, self.search(self.user_tower(users)))


def recall(found: np.ndarray, played: np.ndarray) -> float:
    return float((found == played[:, None]).any(axis=1).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=2000)
    users, items = make_plays(parser.parse_args().users)
    cut = len(users) * 9 // 10
    names, item, plays = np.unique(items[:cut], return_inverse=True, return_counts=True)
    training = {"user": users[:cut], "item": items[:cut], "share": plays[item] / cut}

    keras.utils.set_random_seed(0)
    model = TwoTowers()
    model.compile("adam")
    model.fit(training, batch_size=256, epochs=3, verbose=0)

    with tempfile.TemporaryDirectory() as directory:
        signature = [tf.TensorSpec([None], tf.string)]
        mxrec.export_model(Index(model), directory, input_signature=signature)
        index = tf.saved_model.load(directory)  # needs neither mxrec nor Keras RS
    found = np.char.decode(index.serve(users[cut:]).numpy().astype(bytes))

    most_played = names[np.argsort(-plays)[:TOP]]
    print(f"Best for {users[cut]}: {', '.join(found[0, :3])}")
    print(f"Recall@{TOP} of the most played items: {recall(most_played, items[cut:]):.3f}")
    print(f"Recall@{TOP} of the exported index: {recall(found, items[cut:]):.3f}")


if __name__ == "__main__":
    main()
