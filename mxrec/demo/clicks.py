"""The samples that the demo learns from."""

import dataclasses

import numpy as np
import tensorflow as tf


@dataclasses.dataclass(frozen=True)
class Clicks:
    """For each sample: an int64 user, item and bag of tags, and a label that is 1 for a click."""

    users: np.ndarray
    items: np.ndarray
    tags: tf.RaggedTensor
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray) -> "Clicks":
        tags = tf.gather(self.tags, rows)
        return Clicks(self.users[rows], self.items[rows], tags, self.labels[rows])

    def split(self, seed: int) -> tuple["Clicks", "Clicks"]:
        """A random four fifths to train on, and the fifth that is held out."""
        held_out, training = np.split(
            np.random.default_rng(seed).permutation(len(self)), [len(self) // 5]
        )
        return self.take(training), self.take(held_out)

    def batches(self, size: int, *, shuffle: bool = False) -> tf.data.Dataset:
        """`({"user": ..., "item": ..., "tags": ...}, labels)`, as `fit` takes them."""
        features = {"user": self.users, "item": self.items, "tags": self.tags}
        # Tensors are shared with the pipeline, where arrays would be copied into its graph.
        columns = tf.nest.map_structure(tf.identity, (features, self.labels))
        rows = tf.data.Dataset.range(len(self))
        if shuffle:
            rows = rows.shuffle(min(len(self), 100_000))

        def gather(batch: tf.Tensor) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
            return tf.nest.map_structure(lambda column: tf.gather(column, batch), columns)

        # Gathering a batch at once is far quicker than joining ragged samples one by one.
        return rows.batch(size).map(gather).prefetch(2)
