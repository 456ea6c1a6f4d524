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

_ROTATIONS, _EPOCHS = 10, 5
_JOBS = {"a": "A, Zipf, Adagrad step", "model": "B, click model under `fit`"}
_ALONE, _PLAIN = (1, "float32"), (2, "float32")


def _on_each_rank(shrink: int, wire_dtype: str) -> None:
    """Rank 0 prints the figures. Each rank trains on full batches of its own."""
    from benchmarks.contenders import ours

    ours.use_threads(1)
    import keras
    import tensorflow as tf

    import mxrec
    from benchmarks.contenders._tensorflow import CLICK_STEPS, call_times, training_step
    from mxrec._comm import together
    from mxrec._comm.world import current_world

    mxrec.init(wire_dtype=wire_dtype)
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
    rounds = [
        {
            (ranks, wire): json.loads(mpirun(ranks, "self,sm", __name__, settings.shrink, wire))
            for ranks, wire in (_ALONE, _PLAIN, (2, "bfloat16"))
        }
        for _ in range(settings.loads)
    ]
    runs, rows = rounds[0], []
    for job, name in _JOBS.items():
        for case in runs:
            ranks, ms = case[0], statistics.median(each[case][job][0] for each in rounds)
            gains = [ranks * each[_ALONE][job][0] / each[case][job][0] for each in rounds]
            speed = map(report.figure, (ms, 1e3 * ranks * A.bags / ms))
            sent = report.figure(runs[case][job][1] / 1e6)
            rows.append([name, *case, *speed, report.spread(gains) if ranks > 1 else "", sent])
    header = "Job", "Ranks", "Wire", "Step, ms", "Samples a second", "Against 1 rank", "MB sent"
    report.table("One thread a rank", header, rows)
    whole = runs[_ALONE]["bytes"][0]
    shares = " and ".join(f"{size / whole:.1%}" for size in runs[_PLAIN]["bytes"])
    print(f"\nThe two ranks hold {shares} of the one rank's bytes on A.")
    distinct = runs[_PLAIN]["distinct"]
    exchanged = distinct * (8 + 8 * A.dim) / 1e6
    costs = [(each[_PLAIN]["a"][0] - each[_ALONE]["a"][0]) / exchanged for each in rounds]
    print(f"A batch of A has {distinct:,.0f} distinct keys, or {exchanged:.1f} MB to exchange.")
    print(f"Each MB adds {report.spread(costs)} ms, the copy through shared memory included.")


if __name__ == "__main__":
    _on_each_rank(int(sys.argv[1]), sys.argv[2])
