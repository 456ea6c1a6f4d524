"""mxrec's measurements of a server's work: taking deltas, and answering from an export."""

import dataclasses
import itertools
import statistics
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import mxrec
from benchmarks import memory
from benchmarks.contenders._tensorflow import call_times, inference, use_threads
from benchmarks.contenders.ours import filled_layer, new_layer
from benchmarks.workloads import Workload

__all__ = ["use_threads"]

REQUEST = Workload(rows=2_000_000, dim=16, bags=500, width=20)
_ROUNDS = 15


def _model(layer: mxrec.SparseEmbedding, ragged: bool = False) -> keras.Model:
    ids = keras.Input((None if ragged else REQUEST.width,), dtype="int64", ragged=ragged)
    return keras.Model(ids, layer(ids))


def _seconds(work: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    start = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - start


def deltas(rows: int, sizes: list[int], folder: str) -> dict[str, Any]:
    """Seconds of restores into a server, and its longest wait for a request during each."""
    workload = dataclasses.replace(REQUEST, rows=rows)
    layer, rng = filled_layer(workload, name="items"), np.random.default_rng(0)
    trainer = _model(layer)
    mxrec.save_checkpoint(trainer, folder)
    found: dict[str, Any] = {"deltas": [], "bytes": []}
    for rows_only in (False, True):
        server = _model(new_layer(workload.dim, name="items"))
        with memory.watch() as used:
            mxrec.restore_checkpoint(server, folder, rows_only=rows_only)
        found["bytes"].append(used.growth / rows)

    def restore(model: keras.Model) -> float:
        return _seconds(mxrec.restore_checkpoint, model, folder, rows_only=True)

    def save_delta(size: int) -> None:
        keys = rng.choice(workload.keys, size, replace=False)
        layer.table.assign(keys, rng.random((size, workload.dim)))
        mxrec.save_checkpoint(trainer, folder, delta=True, max_to_keep=None)

    def longest_request() -> float:
        done, times = threading.Event(), []

        def ask() -> None:
            while not done.is_set():
                times.append(_seconds(serve, request))

        asking = threading.Thread(target=ask)
        asking.start()
        restore(server)
        done.set()
        asking.join()
        return max(times)

    serve, request = inference(server), tf.constant(workload.keys[workload.batches("zipf")[0, 0]])
    serve(request)
    found["full"] = [restore(_model(new_layer(workload.dim, name="items"))) for _ in range(5)]
    found["none"] = [restore(server) for _ in range(5)]
    for size in sizes:
        seconds, waits = [], []
        for _ in range(5):
            save_delta(size)
            seconds.append(restore(server))
            save_delta(size)
            waits.append(longest_request())
        found["deltas"].append((seconds, waits))
    np.testing.assert_array_equal(server(request), trainer(request))
    return found


def export(
    rows: int, folder: str, quantize: str | None = None, ragged: bool = False, **arguments: Any
) -> dict[str, Any]:
    """What an export takes to write, and its time for a request over the live table's."""
    workload = dataclasses.replace(REQUEST, rows=rows)
    model = _model(filled_layer(workload, **arguments), ragged)
    # The first export of a process imports and sets up much that has nothing to do with the table.
    mxrec.export_model(_model(new_layer(workload.dim)), folder)
    with memory.watch() as used:
        seconds = _seconds(mxrec.export_model, model, folder, quantize=quantize)
    size = sum(path.stat().st_size for path in Path(folder, "variables").iterdir())
    found: dict[str, Any] = {"seconds": seconds, "bytes": size, "peak": used.peak_growth}
    loaded = tf.saved_model.load(folder)
    live, served = inference(model), loaded.serve
    for ids in ("uniform", "zipf"):
        batches = workload.keys[workload.batches(ids, 200)[:, 0]]
        requests = list(map(tf.constant, batches))
        if ragged:
            splits = tf.range(0, batches[0].size + 1, workload.width, tf.int64)
            requests = [tf.RaggedTensor.from_row_splits(b.ravel(), splits) for b in batches]
        np.testing.assert_allclose(served(requests[0]), live(requests[0]), atol=0.05)
        stream = itertools.cycle(requests)
        found[ids] = [
            [statistics.median(call_times(f, itertools.islice(stream, 60))) for f in (live, served)]
            for _ in range(_ROUNDS)
        ]
    return found
