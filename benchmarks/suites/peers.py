"""mxrec beside torch, FBGEMM, TFRA and stock TensorFlow, and beside the machine's own floors."""

import functools
from collections.abc import Callable
from typing import Any

from benchmarks import chart, report
from benchmarks.race import Entry, Settings, Timing, race, race_once
from benchmarks.workloads import A, B

_BOTH = ("uniform", "zipf")
_MAX, _PADDED, _ROWWISE = {"mode": "max"}, {"padding": True}, {"optimizer": "rowwise_adagrad"}


def _on_a(*entries: Entry) -> Callable[[Settings], list[list[Timing]]]:
    return functools.partial(race, entries, A, _BOTH)


def _on_b(*entries: Entry) -> Callable[[Settings], list[list[Timing]]]:
    return functools.partial(race, entries, B, ("zipf",))


def _whole(ids: str, *entries: Entry) -> Callable[[Settings], list[list[Timing]]]:
    return functools.partial(race_once, entries, ids)


def _ours(case: str, options: dict[str, Any] | None = None) -> Entry:
    return Entry("mxrec", "ours", case, options or {})


_JOBS = {
    "A, `embedding_bag` sum": _on_a(
        _ours("bag"),
        Entry("torch", "pytorch", "bag", target=(1, 0.9)),
        Entry("`embedding_lookup_sparse`", "stock_tensorflow", "bag", target=10),
        Entry("floor: bare read", "floors", "read", agrees="none"),
    ),
    "A, `embedding_bag` max": _on_a(
        _ours("bag", _MAX), Entry("torch", "pytorch", "bag", _MAX, target=15)
    ),
    "A, sum with padding": _on_a(
        _ours("bag", _PADDED), Entry("torch", "pytorch", "bag", _PADDED, target=10)
    ),
    "A, table lookup and sum": _on_a(
        _ours("lookup"), Entry("TFRA", "tfra", "lookup", target=(12, 10))
    ),
    "A, Adagrad step": _on_a(
        _ours("step"),
        Entry("FBGEMM", "pytorch", "step", target=(8, 7)),
        Entry("TFRA", "tfra", "step", target=20),
        # Keras squares the gradients of a repeated id one by one.
        Entry("Keras `Embedding`", "stock_tensorflow", "step", target=40, agrees="single"),
        Entry("floor: bare read-modify-write", "floors", "modify", {}, (0.45, 0.35), "none"),
    ),
    "A, row-wise Adagrad step": _on_a(
        _ours("step", _ROWWISE), Entry("FBGEMM", "pytorch", "step", _ROWWISE, target=(2, 2.5))
    ),
    "B fed a dict, Adagrad step": _on_b(
        _ours("collection_step"),
        Entry("FBGEMM", "pytorch", "step", target=7),
        Entry("floor: bare step", "floors", "step", target=1 / 1.3),
    ),
    "B fed a dict, row-wise Adagrad step": _on_b(
        _ours("collection_step", _ROWWISE), Entry("FBGEMM", "pytorch", "step", _ROWWISE, target=3.5)
    ),
    "B fed one tensor, Adagrad step": _on_b(
        _ours("collection_step", {"as_dict": False}), Entry("FBGEMM", "pytorch", "step", target=7)
    ),
    "C, Adagrad step": _whole(
        "drifting", _ours("traffic"), Entry("TFRA", "tfra", "traffic", target=15)
    ),
    "Filling 4,000,000 keys, a step": _whole(
        "new", _ours("fill"), Entry("TFRA", "tfra", "fill", target=10)
    ),
    "B, click model under `fit`, a step": _whole(
        "zipf",
        _ours("click_model"),
        Entry("Keras `Embedding`", "stock_tensorflow", "click_model", target=5),
        Entry("TFRA", "tfra", "click_model", target=2),
        Entry("floor: constant rows", "stock_tensorflow", "constant_model", target=0.85),
        Entry(
            "floor: those, and their gradient",
            "stock_tensorflow",
            "constant_model",
            {"differentiated": True},
        ),
    ),
}


def run(settings: Settings) -> None:
    results: dict[str, list[list[Timing]]] = {}
    rows = (
        row
        for job, contest in _JOBS.items()
        if settings.only.lower() in job.lower()
        for row in report.race_rows(job, results.setdefault(job, contest(settings)))
    )
    report.table("Beside the peers", report.RACE_HEADER, rows)
    if settings.chart:
        chart.write(settings.chart, results)
