"""Directories of checkpoints with seeded, random histories, and what each step should hold."""

import keras
import numpy as np

import mxrec
from tests.helpers import step, whole_state

OPTIONS = {
    "plain": {},
    "bfloat16": {"row_dtype": "bfloat16"},
    "admission": {"access_threshold": 2, "eviction_threshold": 3},
    "strings": {"keep_strings": True, "access_threshold": 2},
    "lfu": {"device_vocabulary_size": 25, "when_full": "lfu"},
    "lru": {"device_vocabulary_size": 25, "when_full": "lru"},
}


def new_layer(kind):
    optimizer = keras.optimizers.Adam(0.1)
    return mxrec.SparseEmbedding(3, optimizer=optimizer, name="users", seed=1, **OPTIONS[kind])


def ids_of(kind, numbers):
    numbers = np.asarray(numbers, np.int64)
    return [f"person-{n}-é" for n in numbers] if kind == "strings" else (numbers - 20) * (2**57 + 1)


def history(folder, kind, seed=0, deltas=(False, True, True, False, True, True)):
    """Returns the layer, and its whole state by step."""
    rng, layer, states = np.random.default_rng(seed), new_layer(kind), {}
    for delta in deltas:
        for _ in range(2):
            ids, weights = ids_of(kind, rng.integers(0, 40, 20)), rng.normal(size=(20, 3))
            step(layer, lambda ids=ids, weights=weights: layer(ids, training=True) * weights)
        layer.table.remove(ids_of(kind, rng.integers(0, 40, 3)))
        layer.table.evict()
        mxrec.save_checkpoint(layer, folder, delta=delta, max_to_keep=None)
        states[layer.table.stats()["steps"]] = whole_state(layer)
    return layer, states


def restored(folder, kind, **arguments):
    mxrec.restore_checkpoint(layer := new_layer(kind), folder, **arguments)
    return layer


def all_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


class Copy(dict):
    """A reader of changes, with the rows that it has."""

    cursor = None

    def follow(self, folder):
        for batch in mxrec.read_changes(folder, since=self.cursor):
            for key in batch.removed.tolist():
                self.pop(key, None)
            self.update(zip(batch.keys.tolist(), batch.rows.tolist(), strict=True))
            self.cursor = batch.cursor
        return self
