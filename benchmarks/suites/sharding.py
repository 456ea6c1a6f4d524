"""One rank against two, each with one thread."""

import dataclasses
import importlib.util
import json
import statistics
import sys
import time
from typing import Any

from benchmarks import report
from benchmarks.peers import mpirun
from benchmarks.race import Settings
from benchmarks.workloads import A

_STEPS = 60


def _on_each_rank(shrink: int) -> None:
    """Rank 0 prints the figures. Each rank trains on full batches of its own."""
    from benchmarks.contenders import ours

    ours.use_threads(1)
    import keras
    import tensorflow as tf

    from benchmarks.contenders._tensorflow import CLICK_STEPS, training_step
    from mxrec.distributed import _together, _world

    (rank, ranks), world = _together.rank_and_size(), _world.current()

    def sent() -> int:
        return world.bytes_sent if world else 0

    workload = dataclasses.replace(A, rows=A.rows // shrink)
    layer = ours.filled_layer(workload)
    call = training_step(workload, layer, layer, keras.optimizers.SGD())
    batches = [
        tf.constant(workload.keys[b[0]]) for b in workload.batches("zipf", 16 * ranks)[rank::ranks]
    ]
    call(batches[0])
    times, before = [], sent()
    for step in range(_STEPS):
        start = time.perf_counter()
        call(batches[step % 16])
        times.append(1e3 * (time.perf_counter() - start))
    figures: dict[str, Any] = {
        "a": [statistics.median(times), (sent() - before) / _STEPS],
        "distinct": statistics.mean(len(tf.unique(tf.reshape(b, [-1])).y) for b in batches),
        "bytes": _together.gather("bytes", layer.table.stats()["bytes"]),
    }
    del layer, call
    fit = ours.click_model_fit(shrink, rank, ranks)
    before = sent()
    epochs = [fit() for _ in range(3)]
    figures["model"] = [statistics.median(epochs), (sent() - before) / (3 * CLICK_STEPS)]
    if rank == 0:
        print(json.dumps(figures))


def run(settings: Settings) -> None:
    if importlib.util.find_spec("mpi4py") is None:
        print("\nSharding is not measured: it needs the extra `mpi`.")
        return
    runs = {
        ranks: json.loads(mpirun(ranks, "self,sm", __name__, settings.shrink)) for ranks in (1, 2)
    }
    rows = []
    for job, name in {"a": "A, Zipf, Adagrad step", "model": "B, click model under `fit`"}.items():
        for ranks, figures in runs.items():
            (ms, sent), alone = figures[job], runs[1][job][0]
            cells = ms, 1e3 * ranks * A.bags / ms, ranks * alone / ms, sent / 1e6
            rows.append([name, ranks, *map(report.figure, cells)])
    header = (
        "Job",
        "Ranks",
        "Step, ms",
        "Samples a second",
        "Against 1 rank",
        "MB sent, a rank a step",
    )
    report.table("One thread a rank", header, rows)
    shares = " and ".join(f"{size / runs[1]['bytes'][0]:.1%}" for size in runs[2]["bytes"])
    print(f"\nThe two ranks hold {shares} of the one rank's bytes on A.")
    print(f"A batch of A has {runs[2]['distinct']:,.0f} distinct keys.")


if __name__ == "__main__":
    _on_each_rank(int(sys.argv[1]))
