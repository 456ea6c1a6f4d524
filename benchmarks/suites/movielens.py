"""What admission and quantization do to the demo's model on MovieLens."""

import tempfile
from pathlib import Path

from benchmarks import report
from benchmarks.race import Settings


def run(settings: Settings) -> None:
    if settings.movielens is None:
        print("\nThe MovieLens figures are not measured: pass --movielens DIR.")
        return
    import keras
    import numpy as np
    import tensorflow as tf

    import mxrec
    from mxrec.demo import model, movielens

    training, held_out = movielens.load(settings.movielens).split(0)
    admission, exports = [], []
    for threshold in (None, 1, 3, 10):
        keras.utils.set_random_seed(0)
        built = model.build(access_threshold=threshold)
        auc, _ = model.train(
            built, training.batches(512, shuffle=True), held_out.batches(512), 8, 0
        )
        keys = sum(int(table.size()) for table in model.tables_of(built))
        admission.append([threshold, f"{keys:,}", f"{auc:.4f}"])
        for quantize in (None, "float16", "int8") if threshold is None else ():
            with tempfile.TemporaryDirectory() as folder:
                mxrec.export_model(built, folder, quantize=quantize)
                size = sum(path.stat().st_size for path in Path(folder, "variables").iterdir())
                served, metric = tf.saved_model.load(folder), keras.metrics.AUC(2000)
                for features, labels in held_out.batches(4096):
                    metric.update_state(labels, np.ravel(served.serve(features)))
            exports.append([quantize or "float32", f"{size:,}", f"{float(metric.result()):.4f}"])
    report.table("Admission on MovieLens", ("`access_threshold`", "Keys stored", "AUC"), admission)
    report.table("Exports of the MovieLens model", ("Rows", "Bytes of variables", "AUC"), exports)
