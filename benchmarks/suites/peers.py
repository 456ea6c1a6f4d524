"""mxrec beside torch, FBGEMM, TorchRec, TFRA and stock TensorFlow, and the machine's floors."""

import functools
from collections.abc import Callable
from typing import Any

from benchmarks import chart, report
from benchmarks.race import Entry, Settings, Timing, race, race_once
from benchmarks.workloads import TRAFFIC_STEPS, A, B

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


def _fbgemm(rule: str, target: float | None = None) -> list[Entry]:
    """Which of its two Adagrads is the faster depends on the processor, so each job meets both."""
    return [
        Entry(
            *("FBGEMM", "pytorch", "step", {"optimizer": each}, target),
            agrees="all" if each == rule else "none",
            way=way,
        )
        for each, way in (("adagrad", "Adagrad"), ("rowwise_adagrad", "row-wise Adagrad"))
    ]


def _keras(case: str) -> list[Entry]:
    return [
        # Keras squares the gradients of a repeated id one by one.
        Entry("Keras `Embedding`", "stock_tensorflow", case, agrees="single", way="as it comes"),
        Entry("Keras `Embedding`", "stock_tensorflow", case, {"sparse": True}, way="sparse kernel"),
    ]


def _torchrec(rule: str, interval: int) -> Entry:
    options = {"optimizer": rule, "interval": interval}
    return Entry("TorchRec", "pytorch", "traffic", options, way=f"{rule}, interval {interval}")


_JOBS = {
    "A, `embedding_bag` sum": _on_a(
        _ours("bag"),
        Entry("torch", "pytorch", "bag", target=(1, 0.9)),
        Entry("TensorFlow", "stock_tensorflow", "bag", way="`embedding_lookup_sparse`"),
        Entry("TensorFlow", "stock_tensorflow", "compiled_bag", way="XLA"),
        Entry("floor: bare read", "floors", "read", agrees="none"),
    ),
    "A, `embedding_bag` max": _on_a(
        _ours("bag", _MAX),
        Entry("torch", "pytorch", "bag", _MAX, way="`embedding_bag`"),
        Entry("torch", "pytorch", "gathered_max", way="`amax`"),
    ),
    "A, sum with padding": _on_a(
        _ours("bag", _PADDED),
        Entry("torch", "pytorch", "bag", _PADDED, way="`padding_idx`"),
        Entry("torch", "pytorch", "masked_sum", way="weights"),
    ),
    "A, table lookup and sum": _on_a(
        _ours("lookup"),
        Entry("TFRA", "tfra", "lookup", way="distinct ids"),
        Entry("TFRA", "tfra", "lookup", {"with_unique": False}, way="all ids"),
    ),
    "A, Adagrad step": _on_a(
        _ours("step"),
        *_fbgemm("adagrad"),
        Entry("TFRA", "tfra", "step", target=20),
        Entry("floor: bare read-modify-write", "floors", "modify", {}, (0.45, 0.35), "none"),
    ),
    "A, the same step": _on_a(_ours("step"), *_keras("step")),
    "A, row-wise Adagrad step": _on_a(_ours("step", _ROWWISE), *_fbgemm("rowwise_adagrad", 2)),
    "B fed a dict, Adagrad step": _on_b(
        _ours("collection_step"),
        *_fbgemm("adagrad"),
        Entry("floor: bare step", "floors", "step", target=1 / 1.3),
    ),
    "B fed a dict, row-wise Adagrad step": _on_b(
        _ours("collection_step", _ROWWISE), *_fbgemm("rowwise_adagrad")
    ),
    "B fed one tensor, Adagrad step": _on_b(
        _ours("collection_step", {"as_dict": False}),
        *_fbgemm("adagrad"),
        Entry("floor: bare step", "floors", "step", target=1 / 1.3),
    ),
    "C, Adagrad step": _whole(
        "drifting",
        _ours("traffic"),
        Entry("TFRA", "tfra", "traffic", target=15),
        # The timed steps hold one admission at the longer interval.
        *(_torchrec(rule, TRAFFIC_STEPS) for rule in ("adagrad", "rowwise_adagrad")),
        _torchrec("adagrad", 1),
    ),
    "Filling 4,000,000 keys, a step": _whole(
        "new", _ours("fill"), Entry("TFRA", "tfra", "fill", target=10)
    ),
    "B, click model under `fit`, a step": _whole(
        "zipf",
        _ours("click_model"),
        *_keras("click_model"),
        Entry("TFRA", "tfra", "click_model", target=2),
        Entry("floor: constant rows", "stock_tensorflow", "constant_model"),
        Entry(
            "floor: those, and their gradient",
            "stock_tensorflow",
            "constant_model",
            {"differentiated": True},
            target=0.9,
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
