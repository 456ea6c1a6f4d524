"""Ranking: DeepFM over integer ids, strings and ragged bags, all looked up by one collection.

python examples/ranking.py [--users 2000]
"""

import argparse

import keras
import numpy as np
import tensorflow as tf

import mxrec

Features = dict[str, tf.Tensor | tf.RaggedTensor]


def make_clicks(users: int) -> tuple[Features, np.ndarray, np.ndarray]:
    """Returns 100 impressions a user, whether each was clicked, and the true chance of that."""
    random = np.random.default_rng(0)
    items, samples = users // 2, users * 100
    user, item = random.integers(users, size=samples), random.integers(items, size=samples)
    device = random.integers(3, size=samples)
    # An item has 1 to 3 of 30 tags. A user likes some tags, and so does each kind of device.
    tags = tf.ragged.constant([random.choice(30, 1 + n % 3, replace=False) for n in range(items)])
    topic = tf.reduce_mean(tf.gather(random.normal(size=(30, 4)), tags), axis=1).numpy()
    taste = random.normal(size=(users, 4))[user] + random.normal(0, 0.5, (3, 4))[device]
    logit = (taste * topic[item]).sum(axis=1) + random.normal(0, 0.7, items)[item] - 1
    chance = 1 / (1 + np.exp(-logit))
    features = {
        "user": tf.constant(random.integers(2**63, size=users)[user]),
        "item": tf.constant(random.integers(2**63, size=items)[item]),
        "device": tf.gather(["phone", "tablet", "desktop"], device),
        "tags": tf.gather(tf.gather([f"tag-{n}" for n in range(30)], tags), item),
    }
    return features, random.binomial(1, chance), chance


def build_deepfm(dim: int = 8) -> keras.Model:
    inputs = {
        "user": keras.Input((), dtype="int64", name="user"),
        "item": keras.Input((), dtype="int64", name="item"),
        "device": keras.Input((), dtype="string", name="device"),
        "tags": keras.Input((None,), dtype="string", ragged=True, name="tags"),
    }
    # No table needs a vocabulary. A row holds the feature's factors, and then its linear weight.
    tables = {
        name: mxrec.SparseEmbedding(
            dim + 1,
            combiner="mean",
            # A rare id's gradients are tiny, and the default accumulator would drown them.
            optimizer=keras.optimizers.Adagrad(0.1, initial_accumulator_value=1e-5),
            name=f"{name}_table",
        )
        for name in inputs
    }
    joined = mxrec.SparseEmbeddingCollection(tables, concatenate=True, name="tables")(inputs)
    rows = keras.layers.Reshape((len(tables), dim + 1))(joined)
    factors, linear = rows[:, :, :dim], keras.ops.sum(rows[:, :, dim:], axis=1)

    # The factorization machine: the sum of the dot products of all pairs of features.
    pairs = keras.ops.sum(factors, axis=1) ** 2 - keras.ops.sum(factors**2, axis=1)
    pairs = keras.ops.sum(pairs, axis=1, keepdims=True) / 2
    deep = keras.layers.Dense(32, "relu", name="hidden")(joined)
    deep = keras.layers.Dense(1, name="out")(deep)

    model = keras.Model(inputs, keras.ops.sigmoid(linear + pairs + deep))
    # Adam trains the dense layers. Each of its steps makes the tables step, by their own rule.
    model.compile("adam", "binary_crossentropy")
    return model


def auc(clicks: np.ndarray, scores: np.ndarray) -> float:
    return float(keras.metrics.AUC(1000)(clicks, scores))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=2000)
    features, clicks, chance = make_clicks(parser.parse_args().users)
    cut = len(clicks) * 9 // 10
    training = {name: ids[:cut] for name, ids in features.items()}
    held_out = {name: ids[cut:] for name, ids in features.items()}

    keras.utils.set_random_seed(0)
    model = build_deepfm()
    model.fit(training, clicks[:cut], batch_size=512, epochs=2, verbose=0)
    predicted = model.predict(held_out, batch_size=4096, verbose=0)

    # The baseline scores an impression by how often its item was clicked in training.
    item = np.unique(features["item"], return_inverse=True)[1]
    rate = (np.bincount(item[:cut], clicks[:cut]) + 1) / (np.bincount(item[:cut]) + 2)

    mxrec.summary(model)
    print(f"AUC of the item's click rate: {auc(clicks[cut:], rate[item[cut:]]):.3f}")
    print(f"AUC of DeepFM: {auc(clicks[cut:], predicted):.3f}")
    print(f"AUC of the true chances: {auc(clicks[cut:], chance[cut:]):.3f}")


if __name__ == "__main__":
    main()
