"""Retrieval: two towers with a logQ correction and mixed negatives, beside Keras's Embedding.

python examples/retrieval.py [--movielens DIR] [--epochs 6] [--seed 0]
"""

import argparse
import csv
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import mxrec

DIM, BATCH, RANDOM_NEGATIVES, TOP = 32, 512, 256, 100


def read_plays(movielens: Path | None) -> tuple[np.ndarray, np.ndarray]:
    """Returns who took which item. Without MovieLens, made-up users mostly keep to one genre."""
    if movielens:
        with open(movielens / "ratings.csv", encoding="utf-8-sig", newline="") as file:
            pairs = [(int(row["userId"]), int(row["movieId"])) for row in csv.DictReader(file)]
    else:
        random, popularity = np.random.default_rng(0), 1 / np.arange(10, 310)
        users = random.integers(500, size=30_000)
        genres = np.where(random.random(len(users)) < 0.9, users, random.permutation(users)) % 9
        ranks = random.choice(len(popularity), len(users), p=popularity / popularity.sum())
        pairs = sorted(set(zip(users + 2**62, ranks * 9 + genres + 2**62, strict=True)))
    users, items = np.random.default_rng(0).permutation(pairs).T
    return users, items


class Sparse(mxrec.SparseEmbedding):
    """The table is the catalogue. It knows which ids there are, and how often each has come."""

    def __init__(self, _ids: np.ndarray) -> None:
        super().__init__(DIM, count_keys=True)

    def random_ids(self) -> tf.Tensor:
        return self.table.random_keys(RANDOM_NEGATIVES)[0]

    def counts(self, ids: tf.Tensor) -> tf.Tensor:
        """The table counts every lookup that is trained, so random negatives are in this too."""
        return tf.cast(self.table.usage(ids), tf.float32) + 1

    def best(self, queries: tf.Tensor, seen: tf.RaggedTensor) -> tf.Tensor:
        return self.table.top_k(queries, TOP, exclude=seen)[1]


class Twin(keras.Layer):
    """The same with Keras's Embedding, which must be given all ids and their counts beforehand."""

    def __init__(self, ids: np.ndarray) -> None:
        super().__init__()
        self.ids, counts = np.unique(ids, return_counts=True)
        negatives = len(ids) * RANDOM_NEGATIVES / BATCH / len(counts)
        self.totals = np.float32(counts + negatives)
        self.rows = keras.layers.Embedding(len(self.ids), DIM)

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        return self.rows(tf.searchsorted(self.ids, ids))

    def random_ids(self) -> tf.Tensor:
        return tf.gather(self.ids, tf.random.uniform([RANDOM_NEGATIVES], 0, len(self.ids), "int32"))

    def counts(self, ids: tf.Tensor) -> tf.Tensor:
        return tf.gather(self.totals, tf.searchsorted(self.ids, ids))

    def best(self, queries: tf.Tensor, seen: tf.RaggedTensor) -> tf.Tensor:
        scores = np.array(queries @ tf.transpose(self.rows.embeddings))
        scores[seen.value_rowids(), np.searchsorted(self.ids, seen.values)] = -np.inf
        return tf.gather(self.ids, tf.math.top_k(scores, TOP).indices)


class TwoTowers(keras.Model):
    """Learns to tell each user's item from the batch's other items, and from random ones."""

    def __init__(self, users: Any, items: Any) -> None:
        super().__init__()
        self.users, self.items, self.project = users, items, keras.layers.Dense(DIM)

    def queries(self, users: Any) -> tf.Tensor:
        return self.project(self.users(users))

    def call(self, batch: dict[str, tf.Tensor]) -> tf.Tensor:
        candidates = tf.concat([batch["item"], self.items.random_ids()], 0)
        scores = self.queries(batch["user"]) @ tf.transpose(self.items(candidates))
        # Popular items are candidates more often, and would be punished for it.
        return scores - tf.math.log(self.items.counts(candidates))

    def compute_loss(self, x: Any, y: Any, y_pred: tf.Tensor, *_: Any, **__: Any) -> tf.Tensor:
        own = tf.range(tf.shape(y_pred)[0])
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(own, y_pred))


def measure(kind: type, users: np.ndarray, items: np.ndarray, flags: Any) -> tuple[float, float]:
    """Trains on four fifths of the plays. Returns the recall and the NDCG of the others."""
    keras.utils.set_random_seed(flags.seed)
    cut = len(users) * 4 // 5
    model = TwoTowers(kind(users[:cut]), kind(items[:cut]))
    model.compile(keras.optimizers.Adagrad(0.05, initial_accumulator_value=1e-6))
    plays = {"user": users[:cut], "item": items[:cut]}
    model.fit(plays, batch_size=BATCH, epochs=flags.epochs, verbose=0)

    known, counts = np.unique(users[:cut], return_counts=True)
    seen = tf.RaggedTensor.from_row_lengths(items[np.argsort(users[:cut])], counts)
    found = model.items.best(model.queries(known), seen).numpy()
    asked = cut + np.flatnonzero(np.isin(users[cut:], known))
    _, ranks = np.nonzero(found[np.searchsorted(known, users[asked])] == items[asked, None])
    return len(ranks) / len(asked), np.sum(1 / np.log2(ranks + 2)) / len(asked)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--movielens", type=Path, help="a folder with GroupLens's ratings.csv")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    users, items = read_plays(flags.movielens)
    for name, kind in {"SparseEmbedding": Sparse, "Keras's Embedding": Twin}.items():
        recall, ndcg = measure(kind, users, items, flags)
        print(f"Recall@{TOP} with {name}: {recall:.4f}\nNDCG@{TOP} with {name}: {ndcg:.4f}")


if __name__ == "__main__":
    main()
