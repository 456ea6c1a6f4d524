"""Tables that evict when full, and rows of 16 bits."""

from typing import Any

from benchmarks import report
from benchmarks.peers import measure
from benchmarks.race import Entry, Settings, race
from benchmarks.workloads import A

_BOUND = 2_000_000
_POLICIES = "lru", "lfu"
_TYPES = "float32", "bfloat16", "float16"


def _steps(settings: Settings) -> None:
    def row(label: str, ids: str, steps: int) -> list[str]:
        found = measure(
            "bounded", settings.threads, "evicting_steps", bound=bound, ids=ids, steps=steps
        )
        # The unbounded table's median is the harder baseline. A bounded one's mean includes the few
        # steps that scan the scores.
        plain = found["medians"]["unbounded"]
        ratios = (report.figure(found["means"][policy] / plain) for policy in _POLICIES)
        return [label, f"{found['evicted']:,.0f}", report.figure(plain), *ratios, "1.3"]

    bound = max(_BOUND // settings.shrink, A.bags * A.width)
    report.table(
        f"A step on a full table of {bound:,} keys, as a multiple of an unbounded table's",
        ("Ids", "Evicted a step", "Unbounded, ms", "LRU", "LFU", "Target"),
        [row("Drifting Zipf", "drifting", 100), row("All new", "new", 30)],
    )


def _memory(settings: Settings) -> None:
    def row(label: str, **arguments: Any) -> list[str]:
        found = measure(
            "storage",
            settings.threads,
            "stream",
            keys=keys,
            evicts=False,
            device_vocabulary_size=bound,
            **arguments,
        )
        # Every table is full by the third tenth.
        tenths = found["tenths"][2:]
        sizes = (f"{report.figure(tenths[i] / 1e6)} MB" for i in (0, -1))
        spreads = ((max(tenths) - min(tenths)) / (min(tenths) + x) for x in (0, found["start"]))
        return [label, *sizes, *(f"{spread:.2%}" for spread in spreads), "2%"]

    keys, bound = 50_000_000 // settings.shrink, max(_BOUND // settings.shrink, A.bags * A.width)
    report.table(
        f"Resident memory gained while {keys:,} keys pass through {bound:,} rows of dim 16",
        ("Table", "3rd tenth", "10th", "Spread of the gain", "Of the process", "Target"),
        [
            *(row(policy.upper(), when_full=policy) for policy in _POLICIES),
            row("Pending counts", access_threshold=2),
        ],
    )


def _hit_rates(settings: Settings) -> None:
    names = "lru", "exact lru", "lfu", "exact lfu"

    def row(lifetime: int) -> list[str]:
        found = measure(
            "bounded", settings.threads, "hit_rates", bound=20_000, lifetime=lifetime, steps=1500
        )
        return [f"{lifetime:,}", *(f"{found[name]:.2%}" for name in names)]

    report.table(
        "Hit rates on drifting Zipf ids",
        ("Steps that a key stays popular", "LRU", "Exact LRU", "LFU", "Exact LFU"),
        map(row, (200, 2000, 200_000)),
    )


def _narrow_rows(settings: Settings) -> None:
    def speed_ups(case: str) -> list[list[str]]:
        entries = [Entry(name, "ours", case, {"row_dtype": name}, agrees="none") for name in _TYPES]
        results = race(entries, A, ("uniform", "zipf"), settings)
        return [[report.spread(t[0].ratios(t[i])) for t in results] for i in range(len(_TYPES))]

    def size(name: str) -> str:
        options = {"optimizer": "rowwise_adagrad", "row_dtype": name, "payload": 0}
        found = measure(
            "ours", settings.threads, "footprint", rows=A.rows // settings.shrink, **options
        )
        return f"{found['resident']:.1f}"

    report.table(
        "Workload A by type of row: bytes a key under row-wise Adagrad, and speed against float32",
        ("Type", "Bytes", "Lookup, uniform", "Lookup, Zipf", "Step, uniform", "Step, Zipf"),
        (
            [name, size(name), *lookup, *step]
            for name, lookup, step in zip(
                _TYPES, speed_ups("lookup"), speed_ups("step"), strict=True
            )
        ),
    )


def run(settings: Settings) -> None:
    for name, job in {
        "steps": _steps,
        "memory": _memory,
        "hit rates": _hit_rates,
        "narrow rows": _narrow_rows,
    }.items():
        if settings.only.lower() in name:
            job(settings)
