"""Fits docs/ranks.md's model of a sharded step's time to runs over TCP, and checks it on others."""

import dataclasses
import json
import os
import statistics
import sys
import time
from typing import Any

import numpy as np

from benchmarks import report
from benchmarks.peers import mpirun
from benchmarks.race import Settings
from benchmarks.workloads import A, B

# The ids, the dim and the bags. The model is fitted to the first, and predicts the others.
_FITTED = ("zipf", 64, 4096), ("uniform", 16, 4096), ("uniform", 64, 1024), ("zipf", 16, 64)
_CHECKED = ("zipf", 32, 4096), ("uniform", 64, 4096), ("zipf", 128, 512)
_RANKS = 2, 4
_ROWS, _PROBE_BYTES = 1_000_000, 4_000_000


def _link_ms(world: Any) -> float:
    """What a MB takes while every rank sends as much."""
    outgoing = [
        np.ones(_PROBE_BYTES * (peer != world.rank), np.uint8) for peer in range(world.size)
    ]
    times = []
    for _ in range(30):
        start = time.perf_counter()
        world.all_to_all("probe", outgoing)
        times.append(time.perf_counter() - start)
    return 1e9 * statistics.median(times) / (_PROBE_BYTES * (world.size - 1))


def _on_each_rank(shrink: int) -> None:
    """Rank 0 prints each job's milliseconds, its distinct keys, and its MB to exchange and sent."""
    from benchmarks.contenders import ours

    ours.use_threads(1)
    import keras
    import tensorflow as tf

    from benchmarks.contenders._tensorflow import CLICK_STEPS, call_times, training_step
    from mxrec._comm import together
    from mxrec._comm.world import current_world

    (rank, ranks), world = together.rank_and_size(), current_world()
    jobs: dict[str, list[float]] = {}

    def measure(name: str, times: Any, steps: int, batch: np.ndarray, dim: int) -> None:
        before = world.bytes_sent if world else 0
        ms = statistics.median(times())
        sent = (world.bytes_sent - before) / steps if world else 0
        distinct = sum(len(np.unique(ids)) for ids in batch)
        jobs[name] = [ms, distinct, distinct * (8 + 8 * dim) / 1e6, sent / 1e6]

    def table_step(ids: str, dim: int, bags: int) -> None:
        workload = dataclasses.replace(A, rows=_ROWS // shrink, dim=dim, bags=bags)
        layer, rows = ours.filled_layer(workload), workload.batches(ids, 8 * ranks)[rank::ranks]
        call = training_step(workload, layer, layer, keras.optimizers.SGD())
        batches = [tf.constant(workload.keys[batch[0]]) for batch in rows]
        call_times(call, batches)  # to warm up
        name = f"{ids}, dim {dim}, {bags:,} bags"
        measure(name, lambda: call_times(call, batches * 5), 5 * len(batches), rows[0], dim)

    for shape in _FITTED + _CHECKED:
        table_step(*shape)
    fit = ours.click_model_fit(shrink, rank, ranks)
    batch = dataclasses.replace(B, rows=B.rows // shrink).batches("zipf", 1)[0]
    measure("click model", lambda: [fit() for _ in range(3)], 3 * CLICK_STEPS, batch, B.dim)
    link = _link_ms(world) if world else 0
    if rank == 0:
        print(json.dumps({"jobs": jobs, "link": link}))


def run(settings: Settings) -> None:
    rounds = [
        {n: json.loads(mpirun(n, "self,tcp", __name__, settings.shrink)) for n in (1, *_RANKS)}
        for _ in range(settings.loads)
    ]
    # Ranks that share a core take turns on it, and over loopback the link is work for a core too.
    crowd = {n: max(1, n / len(os.sched_getaffinity(0))) for n in _RANKS}
    link = statistics.median(each[n]["link"] / crowd[n] for each in rounds for n in _RANKS)
    names, cases = list(rounds[0][1]["jobs"]), []
    for name in names:
        alone = statistics.median(each[1]["jobs"][name][0] for each in rounds)
        for n in _RANKS:
            ms, keys, exchanged, sent = np.median([each[n]["jobs"][name] for each in rounds], 0)
            cases.append((name, n, ms, alone + link * sent, np.array([n - 1, keys, exchanged])))
    fitted = [case for case in cases if names.index(case[0]) < len(_FITTED)]
    # By relative error.
    terms = [crowd[n] * sizes / ms for _, n, ms, _, sizes in fitted]
    rest = [1 - crowd[n] * known / ms for _, n, ms, known, _ in fitted]
    costs = np.linalg.lstsq(terms, rest, rcond=None)[0]
    rows = []
    for name, n, ms, known, sizes in cases:
        predicted = crowd[n] * (known + sizes @ costs)
        use = "fitted" if names.index(name) < len(_FITTED) else "checked"
        rows.append(
            [name, use, n, *map(report.figure, (ms, predicted)), f"{predicted / ms - 1:+.0%}"]
        )
    report.table("A step over TCP", ("Job", "Use", "Ranks", "ms", "Predicted", "Error"), rows)
    print(
        f"\n{costs[0]:.3f} ms for each other rank, {1e6 * costs[1]:.1f} ns for each distinct key, "
        f"{costs[2]:.3f} ms for each MB to exchange, and {link:.3f} ms for each MB sent."
    )


if __name__ == "__main__":
    _on_each_rank(int(sys.argv[1]))
