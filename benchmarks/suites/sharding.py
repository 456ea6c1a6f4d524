"""One rank against two, each with one thread."""

import dataclasses
import importlib.util
import json
import statistics
import sys
from typing import Any

from benchmarks import report
from benchmarks.peers import mpirun
from benchmarks.race import Settings
from benchmarks.workloads import A

_ROTATIONS, _EPOCHS = 4, 5


def _on_each_rank(shrink: int) -> None:
    """Rank 0 prints the figures. Each rank trains on full batches of its own."""
    from benchmarks.contenders import ours

    ours.use_threads(1)
    import keras
    import tensorflow as tf

    from benchmarks.contenders._tensorflow import CLICK_STEPS, call_times, training_step
    from mxrec._comm import together
    from mxrec._comm.world import current_world

    (rank, ranks), world = together.rank_and_size(), current_world()

    def sent() -> int:
        return world.bytes_sent if world else 0

    workload = dataclasses.replace(A, rows=A.rows // shrink)
    layer = ours.filled_layer(workload)
    call = training_step(workload, layer, layer, keras.optimizers.SGD())
    batches = [
        tf.constant(workload.keys[b[0]]) for b in workload.batches("zipf", 16 * ranks)[rank::ranks]
    ]
    call_times(call, batches)  # to warm up
    before = sent()
    times = call_times(call, batches * _ROTATIONS)
    figures: dict[str, Any] = {
        "a": [statistics.median(times), (sent() - before) / len(times)],
        "distinct": statistics.mean(len(tf.unique(tf.reshape(b, [-1])).y) for b in batches),
        "bytes": together.all_gather("bytes", layer.table.stats()["bytes"]),
    }
    del layer, call
    fit = ours.click_model_fit(shrink, rank, ranks)
    before = sent()
    epochs = [fit() for _ in range(_EPOCHS)]
    figures["model"] = [statistics.median(epochs), (sent() - before) / (_EPOCHS * CLICK_STEPS)]
    if rank == 0:
        print(json.dumps(figures))


def run(settings: Settings) -> None:
    if importlib.util.find_spec("mpi4py") is None:
        print("\nSharding is not measured: it needs the extra `mpi`.")
        return
    # One rank and two take turns, so that a slow spell of the machine falls on both.
    pairs = [
        {ranks: json.loads(mpirun(ranks, "self,sm", __name__, settings.shrink)) for ranks in (1, 2)}
        for _ in range(settings.loads)
    ]
    runs, rows = pairs[0], []
    for job, name in {"a": "A, Zipf, Adagrad step", "model": "B, click model under `fit`"}.items():
        for ranks in runs:
            ms = statistics.median(pair[ranks][job][0] for pair in pairs)
            gains = [ranks * pair[1][job][0] / pair[ranks][job][0] for pair in pairs]
            speed = map(report.figure, (ms, 1e3 * ranks * A.bags / ms))
            sent = report.figure(runs[ranks][job][1] / 1e6)
            rows.append([name, ranks, *speed, report.spread(gains) if ranks > 1 else "", sent])
    header = (
        "Job",
        "Ranks",
        "Step, ms",
        "Samples a second",
        "Against 1 rank (range)",
        "MB sent, a rank a step",
    )
    report.table("One thread a rank", header, rows)
    shares = " and ".join(f"{size / runs[1]['bytes'][0]:.1%}" for size in runs[2]["bytes"])
    print(f"\nThe two ranks hold {shares} of the one rank's bytes on A.")
    print(f"A batch of A has {runs[2]['distinct']:,.0f} distinct keys.")


if __name__ == "__main__":
    _on_each_rank(int(sys.argv[1]))
