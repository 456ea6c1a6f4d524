"""mxrec's steps and deltas, with and without visits to absent rows."""

import gc
import statistics
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import mxrec
from benchmarks.contenders import LEARNING_RATE
from benchmarks.contenders._tensorflow import call_times, training_step, use_threads
from benchmarks.workloads import Workload

__all__ = ["use_threads"]

_ROUNDS = 5


class _Side:
    """A filled table under Adagrad, whose next checkpoint can be a delta."""

    def __init__(self, workload: Workload, folder: Path, decay: Any = None, l2: Any = None) -> None:
        self._folder, self._layer = (
            folder,
            mxrec.SparseEmbedding(
                workload.dim,
                combiner="sum",
                optimizer=keras.optimizers.Adagrad(LEARNING_RATE, weight_decay=decay),
                embeddings_regularizer=l2 and keras.regularizers.L2(l2),
            ),
        )
        for some, values in workload.value_chunks():
            self._layer.table.assign(workload.keys[some], values)
        self._step = training_step(workload, self._layer, self._layer, keras.optimizers.SGD())
        self._step(tf.constant(workload.keys[workload.batches("uniform", 1)[0, 0]]))
        mxrec.save_checkpoint(self._layer, folder)

    def times(self, batches: list[tf.Tensor]) -> tuple[float, float]:
        """Of the median step on these batches, and of the delta that follows them."""
        step = statistics.median(call_times(self._step, batches))
        start = time.perf_counter()
        mxrec.save_checkpoint(self._layer, self._folder, delta=True, max_to_keep=None)
        return step, time.perf_counter() - start


def ratios(rows: int, dim: int, spans: list[int], folder: str) -> list[list[Any]]:
    """A table that visits absent rows takes turns with one that has neither decay nor penalty.

    For each option and kind of ids, it gives the median ratio of their steps, and of their deltas
    after each number of steps in `spans`. No batch repeats within a delta.
    """
    workload, lines = Workload(rows=rows, dim=dim), []
    streams = {
        ids: [tf.constant(workload.keys[batch[0]]) for batch in workload.batches(ids, max(spans))]
        for ids in ("uniform", "zipf")
    }
    plain = _Side(workload, Path(folder, "plain"))
    for name, option in {"Weight decay": {"decay": 0.004}, "`L2`": {"l2": 1e-5}}.items():
        side = _Side(workload, Path(folder, *option), **option)
        for ids, batches in streams.items():
            turns = [
                [np.divide(side.times(batches[:n]), plain.times(batches[:n])) for n in spans]
                for _ in range(_ROUNDS)
            ]
            steps, deltas = np.moveaxis(np.array(turns), -1, 0)
            lines.append([name, ids.capitalize(), np.median(steps), *np.median(deltas, axis=0)])
        del side
        gc.collect()
    return lines
