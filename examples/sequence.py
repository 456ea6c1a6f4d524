"""A sequence model: a GRU reads a padded session, and picks the next item among 20.

python examples/sequence.py [--sessions 30000]
"""

import argparse

import keras
import numpy as np

import mxrec

PADDING, LONGEST, CHOICES, TOPICS = -1, 10, 20, 25


def make_sessions(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns padded histories of 1 to 10 items, and candidates, of which the first came next."""
    random = np.random.default_rng(0)
    ids = random.integers(2**63, size=(TOPICS, max(1, count // 1000)))
    popularity = random.dirichlet(np.ones(ids.shape[1]))
    # Each topic usually leads to one other, as a phone does to a case. So order matters.
    leads_to, topics = (
        random.permutation(TOPICS),
        random.integers(TOPICS, size=(count, LONGEST + 1)),
    )
    for place in range(1, LONGEST + 1):
        follows = random.random(count) < 0.9
        topics[follows, place] = leads_to[topics[follows, place - 1]]
    items = ids[topics, random.choice(ids.shape[1], topics.shape, p=popularity)]
    lengths = random.integers(1, LONGEST + 1, (count, 1))
    history = np.where(np.arange(LONGEST) < lengths, items[:, :-1], PADDING)
    others = random.choice(ids.ravel(), (count, CHOICES - 1))
    return history, np.hstack([np.take_along_axis(items, lengths, axis=1), others])


def build_model(dim: int = 16) -> keras.Model:
    history = keras.Input((None,), dtype="int64", name="history")
    candidates = keras.Input((CHOICES,), dtype="int64", name="candidates")
    # The padding id reads zeros, never gets a row, and is masked.
    items = mxrec.SparseEmbedding(
        dim, padding_idx=PADDING, optimizer=keras.optimizers.Adam(0.03), name="items"
    )
    # Keras hands the mask on, so the GRU's state is the one after the last real item.
    gru = keras.layers.GRU(dim, name="gru")
    gru.supports_masking = True  # It uses the mask anyway, but Keras 3.16 warns that it does not.
    state = gru(items(history))
    # Both lookups train the one table.
    scores = keras.ops.einsum("bd,bcd->bc", state, items(candidates))
    model = keras.Model([history, candidates], scores)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.01), loss)
    return model


def accuracy(scores: np.ndarray) -> float:
    """How often the first candidate beats all the others. A tie is a miss."""
    return float(np.mean(scores[:, 0] > scores[:, 1:].max(axis=1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=int, default=30_000)
    history, candidates = make_sessions(parser.parse_args().sessions)
    cut = len(history) * 9 // 10

    keras.utils.set_random_seed(0)
    model = build_model()
    training = [history[:cut], candidates[:cut]]
    model.fit(training, np.zeros(cut), batch_size=256, epochs=3, verbose=0)

    def score(histories: np.ndarray) -> np.ndarray:
        return model([histories, candidates[cut:]]).numpy()

    scores = score(history[cut:])
    # A reversed history has the same items, and its padding in front.
    reversed_scores = score(history[cut:, ::-1])
    padded_scores = score(np.pad(history[cut:], [(0, 0), (5, 5)], constant_values=PADDING))
    ids, item = np.unique(candidates, return_inverse=True)
    popularity = np.bincount(item[:cut, 0], minlength=len(ids))

    print(f"Accuracy of the most popular candidate: {accuracy(popularity[item[cut:]]):.3f}")
    print(f"Accuracy of the GRU: {accuracy(scores):.3f}")
    print(f"Accuracy of the GRU on reversed histories: {accuracy(reversed_scores):.3f}")
    print(f"Largest change of a score with more padding: {abs(padded_scores - scores).max():g}")


if __name__ == "__main__":
    main()
