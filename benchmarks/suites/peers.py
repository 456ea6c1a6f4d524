"""mxrec beside torch, FBGEMM, TFRA and stock TensorFlow."""

from benchmarks import report
from benchmarks.race import Entry, Settings, race
from benchmarks.workloads import A

_BOTH = ("uniform", "zipf")
_MAX, _PADDED, _ROWWISE = {"mode": "max"}, {"padding": True}, {"optimizer": "rowwise_adagrad"}

# Each job: its workload, its ids, and its entries with ours first.
_JOBS = {
    "A, `embedding_bag` sum": (
        A,
        _BOTH,
        Entry("mxrec", "ours", "bag"),
        Entry("torch", "pytorch", "bag", target=1.0),
        Entry("`embedding_lookup_sparse`", "stock_tensorflow", "bag", target=10),
    ),
    "A, `embedding_bag` max": (
        A,
        _BOTH,
        Entry("mxrec", "ours", "bag", _MAX),
        Entry("torch", "pytorch", "bag", _MAX, target=15),
    ),
    "A, sum with padding": (
        A,
        _BOTH,
        Entry("mxrec", "ours", "bag", _PADDED),
        Entry("torch", "pytorch", "bag", _PADDED, target=10),
    ),
    "A, table lookup and sum": (
        A,
        _BOTH,
        Entry("mxrec", "ours", "lookup"),
        Entry("TFRA", "tfra", "lookup", target=12),
    ),
    "A, Adagrad step": (
        A,
        _BOTH,
        Entry("mxrec", "ours", "step"),
        Entry("FBGEMM", "pytorch", "step", target=6),
        Entry("TFRA", "tfra", "step", target=20),
        # Keras squares the gradients of a repeated id one by one.
        Entry("Keras `Embedding`", "stock_tensorflow", "step", target=40, agrees="single"),
    ),
    "A, row-wise Adagrad step": (
        A,
        _BOTH,
        Entry("mxrec", "ours", "step", _ROWWISE),
        Entry("FBGEMM", "pytorch", "step", _ROWWISE, target=1.5),
    ),
}


def run(settings: Settings) -> None:
    rows = (
        row
        for job, (workload, distributions, *entries) in _JOBS.items()
        if settings.only.lower() in job.lower()
        for row in report.race_rows(job, race(entries, workload, distributions, settings))
    )
    report.table("Beside the peers", report.RACE_HEADER, rows)
