"""What each option of a table adds to the Adagrad step of workload A."""

from typing import Any

from benchmarks import report
from benchmarks.race import Entry, Settings, race
from benchmarks.workloads import A

_MAX_NORM = {"class_name": "MaxNorm", "config": {"max_value": 1, "axis": 1}}
# The suite `decay` has what absent rows add.
_L2 = {"embeddings_regularizer": "l2", "decay_absent_rows": False}
# Each case: the layer's arguments, and the most that its time should be as a multiple of the plain.
_CASES: dict[str, tuple[dict[str, Any], float | None]] = {
    "`clipvalue`": ({"clipping": "clipvalue"}, 1.1),
    "`L2`": (_L2, 1.1),
    "`clipnorm`": ({"clipping": "clipnorm"}, 1.5),
    "`global_clipnorm`": ({"clipping": "global_clipnorm"}, 1.5),
    "`global_clipnorm` and `L2`": (
        {"clipping": "global_clipnorm", **_L2},
        None,
    ),
    "`MaxNorm`": ({"embeddings_constraint": _MAX_NORM}, None),
    "`mask_zero`": ({"mask_zero": True}, None),
}


def run(settings: Settings) -> None:
    chosen = {name: case for name, case in _CASES.items() if settings.only.lower() in name.lower()}
    entries = [Entry(name, "ours", "step", case[0], agrees="none") for name, case in chosen.items()]
    results = race(
        [Entry("plain", "ours", "step", agrees="none"), *entries], A, ("uniform", "zipf"), settings
    )
    rows = (
        [name, *(report.spread(timings[i].ratios(timings[0])) for timings in results), most or ""]
        for i, (name, (_, most)) in enumerate(chosen.items(), 1)
    )
    report.table(
        "Options, as a multiple of the plain step",
        ("Option", "Uniform ids", "Zipf ids", "Target"),
        rows,
    )
