"""A MovieLens model with Keras's Embedding, and the same script with only the layer swapped."""

import functools
import statistics
from typing import Any

from benchmarks import report
from benchmarks.race import Settings

_SEEDS = range(3)
_DIM, _BATCH = 16, 256
_RATES = {
    "SGD": (1.0, 3.0, 10.0),
    "Adagrad": (0.3, 1.0, 3.0),
    "RMSprop": (1e-3, 3e-3, 1e-2),
    "Adam": (1e-4, 3e-4, 1e-3),
    "AdamW": (1e-4, 3e-4, 1e-3),
}
_PENALTIES = 1e-4, 1e-3, 3e-3


def _auc(
    ratings: Any,
    ours: bool,
    rule: str,
    rate: float,
    l2: float = 0,
    *,
    dim: int = _DIM,
    epochs: int = 3,
    **arguments: Any,
) -> float:
    """The mean over the seeds. `arguments` are for the table."""
    import keras
    import numpy as np

    import mxrec

    aucs = []
    for seed in _SEEDS:
        keras.utils.set_random_seed(seed)
        inputs, vectors, fed = [], [], []
        for ids in (ratings.users, ratings.items):
            vocabulary, numbers = np.unique(ids, return_inverse=True)
            layer: Any = functools.partial(keras.layers.Embedding, len(vocabulary))
            if ours:
                layer = functools.partial(mxrec.SparseEmbedding, **arguments)
            inputs.append(keras.Input((), dtype="int64"))
            penalty = keras.regularizers.L2(l2) if l2 else None
            vectors.append(layer(dim, embeddings_regularizer=penalty)(inputs[-1]))
            fed.append(numbers)
        hidden = keras.layers.Dense(32, "relu")(keras.layers.Concatenate()(vectors))
        model = keras.Model(inputs, keras.layers.Dense(1, "sigmoid")(hidden))
        model.compile(
            getattr(keras.optimizers, rule)(rate),
            "binary_crossentropy",
            metrics=[keras.metrics.AUC(2000)],
            steps_per_execution=64,
        )
        order = np.random.default_rng(seed).permutation(len(ratings))
        training, held_out = (
            ([numbers[part] for numbers in fed], ratings.labels[part])
            for part in np.split(order, [len(order) * 4 // 5])
        )
        model.fit(*training, batch_size=_BATCH, epochs=epochs, verbose=0)
        aucs.append(model.evaluate(*held_out, batch_size=4096, verbose=0)[1])
    return statistics.mean(aucs)


def _optimizers(ratings: Any, only: str) -> None:
    lines = []
    for rule, rates in _RATES.items():
        if only in f"optimizers {rule.lower()}":
            twin, rate = max((_auc(ratings, False, rule, rate), rate) for rate in rates)
            lines.append([rule, rate, f"{twin:.4f}", f"{_auc(ratings, True, rule, rate):.4f}"])
    header = "Optimizer", "The twin's best rate", "`Embedding`", "`SparseEmbedding`"
    report.table("AUC with only the layer swapped", header, lines)


def _penalties(ratings: Any) -> None:
    lines = []
    # At the larger width the table of movies is no longer small, and takes turns.
    for dim in (_DIM, 128):
        auc = functools.partial(_auc, ratings, rule="Adam", rate=1e-3, dim=dim, epochs=5)
        twin, l2 = max((auc(False, l2=l2), l2) for l2 in _PENALTIES)
        aucs = auc(False), twin, auc(True, l2=l2), auc(True, l2=l2, decay_absent_rows=False)
        lines.append([dim, l2, *(f"{each:.4f}" for each in aucs)])
    header = "`Embedding`, no L2", "`Embedding`", "`SparseEmbedding`", "Touched rows only"
    report.table("AUC under Adam with L2", ("Dim", "The twin's best L2", *header), lines)


def run(settings: Settings) -> None:
    if settings.movielens is None:
        print("\nThe swap is not measured: pass --movielens DIR.")
        return
    from mxrec.demo import movielens

    ratings, only = movielens.load(settings.movielens), settings.only.lower()
    if only != "l2":
        _optimizers(ratings, only)
    if only in "l2":
        _penalties(ratings)
