"""What admission, a bound, 16 bits and quantization do to the demo's model on MovieLens."""

import itertools
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.peers import mpirun
from benchmarks.race import Settings

_SEEDS = range(5)


def _trained(ratings: Any, seed: int, **arguments: Any) -> tuple[Any, float, list[int]]:
    """The model, its AUC, and the size of each table."""
    import keras

    from mxrec.demo import model

    training, held_out = ratings.split(seed)
    keras.utils.set_random_seed(seed)
    built = model.build(**arguments)
    auc, _ = model.train(built, training.batches(512, shuffle=True), held_out.batches(512), 8, 0)
    return built, auc, [int(table.size()) for table in model.tables_of(built)]


def _savings(ratings: Any) -> None:
    plain = [_trained(ratings, seed)[1:] for seed in _SEEDS]
    sizes = plain[0][1]
    # One bound for every table, since a batch has nearly all the keys of the smallest.
    bound = max(n for n in range(max(sizes)) if 2 * sum(min(n, x) for x in sizes) <= sum(sizes))
    cases: dict[str, dict[str, Any]] = {
        "bfloat16": {"row_dtype": "bfloat16"},
        "float16": {"row_dtype": "float16"},
        f"LFU, {bound:,} keys a table": {"when_full": "lfu", "device_vocabulary_size": bound},
    }
    runs = {"float32, unbounded": plain}
    runs |= {
        name: [_trained(ratings, s, **case)[1:] for s in _SEEDS] for name, case in cases.items()
    }
    aucs = {name: statistics.mean(auc for auc, _ in each) for name, each in runs.items()}
    report.table(
        f"Fewer bytes on MovieLens, over {len(_SEEDS)} seeds",
        ("Tables", "Keys stored", "Mean AUC", "Change"),
        (
            [
                name,
                f"{sum(runs[name][0][1]):,}",
                f"{auc:.4f}",
                f"{auc - aucs['float32, unbounded']:+.4f}",
            ]
            for name, auc in aucs.items()
        ),
    )


def _admission_and_exports(ratings: Any) -> None:
    import keras
    import numpy as np
    import tensorflow as tf

    import mxrec

    admission, exports = [], []
    for threshold in (None, 1, 3, 10):
        built, auc, sizes = _trained(ratings, 0, access_threshold=threshold)
        admission.append([threshold, f"{sum(sizes):,}", f"{auc:.4f}"])
        for quantize in (None, "float16", "int8") if threshold is None else ():
            with tempfile.TemporaryDirectory() as folder:
                mxrec.export_model(built, folder, quantize=quantize)
                size = sum(path.stat().st_size for path in Path(folder, "variables").iterdir())
                served, metric = tf.saved_model.load(folder), keras.metrics.AUC(2000)
                for features, labels in ratings.split(0)[1].batches(4096):
                    metric.update_state(labels, np.ravel(served.serve(features)))
            exports.append([quantize or "float32", f"{size:,}", f"{float(metric.result()):.4f}"])
    report.table("Admission on MovieLens", ("`access_threshold`", "Keys stored", "AUC"), admission)
    report.table("Exports of the MovieLens model", ("Rows", "Bytes of variables", "AUC"), exports)


def _on_each_rank(folder: Path) -> None:
    """Rank 0 prints each seed's AUC for each wire format."""
    import keras
    import numpy as np

    import mxrec
    from mxrec.demo import model, movielens

    (rank, ranks), ratings = mxrec.distributed.rank_and_size(), movielens.load(folder)
    aucs: dict[str, list[float]] = {"float32": [], "bfloat16": []}
    for wire, seed in itertools.product(aucs, _SEEDS):
        mxrec.init(wire_dtype=wire)
        keras.utils.set_random_seed(seed)
        training, held_out = (p.take(np.arange(rank, len(p), ranks)) for p in ratings.split(seed))
        batches = training.batches(512 // ranks, shuffle=True), held_out.batches(512)
        aucs[wire].append(model.train(model.build(), *batches, 8, 0)[0])
        mxrec.terminate()
    if rank == 0:
        print(json.dumps(aucs))


def _wire_formats(folder: Path) -> None:
    aucs = json.loads(mpirun(2, "self,sm", __name__, folder.resolve()))
    gaps = {
        w: max(abs(a - b) for a, b in zip(x, aucs["float32"], strict=True)) for w, x in aucs.items()
    }
    report.table(
        f"Two ranks on MovieLens, over {len(_SEEDS)} seeds",
        ("`wire_dtype`", "Mean AUC", "Largest change of a seed"),
        (
            [wire, f"{statistics.mean(each):.6f}", f"{gaps[wire]:.6f}"]
            for wire, each in aucs.items()
        ),
    )


def run(settings: Settings) -> None:
    if settings.movielens is None:
        print("\nThe MovieLens figures are not measured: pass --movielens DIR.")
        return
    from mxrec.demo import movielens

    ratings = movielens.load(settings.movielens)
    for name, job in {"admission, exports": _admission_and_exports, "savings": _savings}.items():
        if settings.only.lower() in name:
            job(ratings)
    if settings.only.lower() in "wire formats":
        _wire_formats(settings.movielens)


if __name__ == "__main__":
    _on_each_rank(Path(sys.argv[1]))
