"""The next item by SASRec (Kang and McAuley, 2018), beside the same model with Keras's Embedding.

python examples/sasrec.py [--movielens DIR] [--epochs 12] [--seed 0]
"""

import argparse
import collections
import csv
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import mxrec

DIM, LENGTH, NEGATIVES, HELD_OUT, TOP = 32, 30, 256, 10, 100


def read_histories(movielens: Path | None) -> list[list[int]]:
    """Returns each user's items in order. Without MovieLens, they are made-up walks on a ring."""
    if not movielens:
        random = np.random.default_rng(0)
        steps = random.geometric(0.05, (600, 50))
        walks = (random.integers(2000, size=(600, 1)) + steps.cumsum(1)) % 2000 + 2**62
        return [list(dict.fromkeys(walk)) for walk in walks.tolist()]
    rated = collections.defaultdict(list)
    with open(movielens / "ratings.csv", encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            rated[row["userId"]].append((int(row["timestamp"]), int(row["movieId"])))
    return [[item for _, item in sorted(own)] for own in rated.values()]


def last(items: list[int], count: int) -> list[int]:
    """The id 0 pads on the left."""
    return ([0] * count + items[-count:])[-count:]


class Sparse(mxrec.SparseEmbedding):
    """One table embeds histories and candidates, draws the negatives and finds the best items."""

    def __init__(self, _ids: np.ndarray) -> None:
        super().__init__(DIM, mask_zero=True)

    def random_ids(self) -> tf.Tensor:
        return self.table.random_keys(NEGATIVES)[0]

    def best(self, queries: tf.Tensor, seen: tf.RaggedTensor) -> tf.Tensor:
        return self.table.top_k(queries, TOP, exclude=seen)[1]


class Twin(keras.Layer):
    """The same with Keras's Embedding, which must be given all ids beforehand."""

    def __init__(self, ids: np.ndarray) -> None:
        super().__init__()
        self.ids = np.unique(np.append(ids, 0))
        self.rows = keras.layers.Embedding(len(self.ids), DIM)

    def places(self, ids: tf.Tensor) -> tf.Tensor:
        """An unknown id gets the place of the padding."""
        places = tf.searchsorted(self.ids[:-1], tf.reshape(ids, [-1]))
        places = tf.reshape(places, tf.shape(ids))
        return tf.where(tf.gather(self.ids, places) == ids, places, 0)

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        return self.rows(self.places(ids))

    def random_ids(self) -> tf.Tensor:
        return tf.gather(self.ids, tf.random.uniform([NEGATIVES], 1, len(self.ids), "int32"))

    def best(self, queries: tf.Tensor, seen: tf.RaggedTensor) -> tf.Tensor:
        scores = np.array(queries @ tf.transpose(self.rows.embeddings))
        scores[seen.value_rowids(), self.places(seen.values)] = scores[:, 0] = -np.inf
        return tf.gather(self.ids, tf.math.top_k(scores, TOP).indices)


def build_encoder() -> keras.Model:
    """One block of causal self-attention."""
    rows, is_item = keras.Input((LENGTH, DIM)), keras.Input((LENGTH,), dtype="bool")
    hidden = keras.layers.Dropout(0.2)(rows)
    normal = keras.layers.LayerNormalization()(hidden)
    hidden += keras.layers.MultiHeadAttention(1, DIM)(
        normal, normal, attention_mask=is_item[:, None], use_causal_mask=True
    )
    inner = keras.layers.Dense(2 * DIM, "relu")(keras.layers.LayerNormalization()(hidden))
    hidden += keras.layers.Dropout(0.2)(keras.layers.Dense(DIM)(inner))
    return keras.Model([rows, is_item], keras.layers.LayerNormalization()(hidden))


class SASRec(keras.Model):
    """At each position, it learns to tell the next item from random ones."""

    def __init__(self, items: Any) -> None:
        super().__init__()
        self.items, self.encoder = items, build_encoder()
        self.positions = self.add_weight((LENGTH, DIM), "uniform", name="positions")

    def call(self, histories: tf.Tensor) -> tf.Tensor:
        return self.encoder([self.items(histories) + self.positions, histories != 0])

    def compute_loss(self, x: Any, y: Any, y_pred: tf.Tensor, *_: Any, **__: Any) -> tf.Tensor:
        queries, following = y_pred[x != 0], y[x != 0]
        right = tf.reduce_sum(queries * self.items(following), 1, keepdims=True)
        wrong = queries @ tf.transpose(self.items(self.items.random_ids()))
        return tf.reduce_mean(tf.reduce_logsumexp(tf.concat([right, wrong], 1), 1) - right[:, 0])


def measure(kind: type, histories: list[list[int]], flags: Any) -> tuple[float, float]:
    """Returns the recall and the NDCG of each user's last items, which training does not see."""
    keras.utils.set_random_seed(flags.seed)
    pasts = [own[:-HELD_OUT] for own in histories]
    windows = np.array(
        [last(past[:end], LENGTH + 1) for past in pasts for end in range(len(past), 1, -LENGTH)]
    )
    model = SASRec(kind(windows))
    model.compile(keras.optimizers.Adagrad(0.03, initial_accumulator_value=1e-6))
    model.fit(windows[:, :-1], windows[:, 1:], batch_size=64, epochs=flags.epochs, verbose=0)

    asked = [
        own[: len(past) + 1 + n]
        for own, past in zip(histories, pasts, strict=True)
        for n in range(HELD_OUT)
        if past
    ]
    queries = model.predict(np.array([last(own[:-1], LENGTH) for own in asked]), 512, verbose=0)
    seen = tf.RaggedTensor.from_row_lengths(
        np.concatenate([own[:-1] for own in asked]), [len(own) - 1 for own in asked]
    )
    found = model.items.best(queries[:, -1], seen).numpy()
    _, ranks = np.nonzero(found == np.array([own[-1:] for own in asked]))
    return len(ranks) / len(asked), np.sum(1 / np.log2(ranks + 2)) / len(asked)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--movielens", type=Path, help="a folder with GroupLens's ratings.csv")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    histories = read_histories(flags.movielens)
    for name, kind in {"SparseEmbedding": Sparse, "Keras's Embedding": Twin}.items():
        recall, ndcg = measure(kind, histories, flags)
        print(f"Recall@{TOP} with {name}: {recall:.4f}\nNDCG@{TOP} with {name}: {ndcg:.4f}")


if __name__ == "__main__":
    main()
