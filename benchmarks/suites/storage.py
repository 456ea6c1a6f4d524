"""SSD mode, endless streams, checkpoints, Keras's files, and an export past 2 GB."""

import statistics

from benchmarks import report
from benchmarks.peers import measure
from benchmarks.race import Settings

_ROW_BYTES = 2 * 64 * 4


def _megabytes(size: float) -> str:
    return f"{report.figure(size / 1e6)} MB"


def _ssd(settings: Settings) -> None:
    rows = 8_000_000 // settings.shrink
    ram, disk = (
        measure("storage", settings.threads, "tiered", rows=rows, folder=folder)
        for folder in (None, True)
    )
    steps = {"page cache warm": disk["warm"], "page cache dropped before each step": disk["cold"]}
    overhead = (disk["peak"] - rows // 10 * _ROW_BYTES) / rows
    report.table(
        f"SSD mode: {_megabytes(rows * _ROW_BYTES)} of rows, a tenth in RAM",
        ("Figure", "Value"),
        [
            ("Step, all in RAM", f"{report.figure(ram['warm'])} ms"),
            *(
                (
                    f"Step, {name}",
                    f"{report.figure(ms)} ms, {report.figure(ms / ram['warm'])} times that",
                )
                for name, ms in steps.items()
            ),
            ("Hit rate", f"{disk['hit rate']:.1%}"),
            (
                "Peak memory beyond TensorFlow's own",
                f"{_megabytes(disk['peak'])}: the RAM tier and {overhead:.1f} bytes a key",
            ),
            ("Files", _megabytes(disk["files"])),
        ],
    )


def _prefetch(settings: Settings) -> None:
    rows, rounds = 8_000_000 // settings.shrink, settings.rounds * settings.loads
    result = measure(
        "storage", settings.threads, "prefetched", rows=rows, rounds=rounds, folder=True
    )
    turns, names = result["turns"], ("All in RAM", "SSD mode", "SSD mode with `prefetch`")
    dense = statistics.median(turn[0] for turn in turns) - result["tables"]
    report.table(
        f"Cold `fit`: {result['reads']:.0f} ms of reads, {dense:.0f} ms of dense layers",
        ("Model", "A step, ms", "Over all in RAM"),
        [
            (
                name,
                report.spread([turn[i] for turn in turns]),
                report.spread([turn[i] / turn[0] for turn in turns]),
            )
            for i, name in enumerate(names)
        ],
    )


def _background(settings: Settings) -> None:
    for rows in 2_000_000 // settings.shrink, 8_000_000 // settings.shrink:
        result = measure(
            "storage", settings.threads, "background_checkpoints", rows=rows, folder=True
        )
        report.table(
            f"The Checkpoint callback, on {_megabytes(rows * _ROW_BYTES)} of rows",
            ("Figure", "Value"),
            [
                ("`save_checkpoint`, s", report.spread(result["save"])),
                ("Longest pause under `fit`, s", report.spread(result["pause"])),
                ("Until that save is whole, s", report.spread(result["background save"])),
                ("A step meanwhile, over a usual one", report.spread(result["step during it"])),
                ("Added peak memory, MB", report.spread([size / 1e6 for size in result["memory"]])),
            ],
        )


def _streams(settings: Settings) -> None:
    keys = 50_000_000 // settings.shrink
    cases = {
        "Rows, evicted after 20 steps": {},
        "Counts, evicted after 20 steps": {"access_threshold": 2},
    }
    rows = []
    for name, more in cases.items():
        tenths = measure(
            "storage",
            settings.threads,
            "stream",
            keys=keys,
            evicts=True,
            eviction_threshold=20,
            **more,
        )["tenths"]
        rows.append([name, *(_megabytes(tenths[i]) for i in (1, 4, 9))])
    report.table(
        f"A stream of {keys:,} distinct keys at dim 16",
        ("Most memory gained", "2nd tenth", "5th", "10th"),
        rows,
    )
    # Within the limit on pending keys.
    few = min(keys, 16_000_000)
    kept = measure(
        "storage",
        settings.threads,
        "stream",
        keys=few,
        evicts=False,
        access_threshold=2,
        eviction_threshold=20,
    )
    each = kept["last"] / kept["pending_keys"]
    print(f"\nWithout eviction, each of its waiting keys takes {each:.1f} bytes.")


def _checkpoints(settings: Settings) -> None:
    result = measure(
        "storage", settings.threads, "checkpoints", rows=4_000_000 // settings.shrink, folder=True
    )
    full = _megabytes(result["bytes"])

    report.table(
        "Checkpoints",
        ("Job", "Size", "Seconds"),
        [
            ("Plain write and fsync", full, report.spread(result["writes"])),
            (
                f"Full save, which adds {result['memory']:.1%} to peak memory",
                full,
                report.spread(result["saves"]),
            ),
            *(
                (f"Delta of {rows:,} rows", _megabytes(size), report.figure(seconds))
                for rows, size, seconds in result["deltas"]
            ),
            ("Restore of the full save and those deltas", "", report.figure(result["restore"])),
        ],
    )


def _keras_files(settings: Settings) -> None:
    def row(name: str) -> tuple[str, ...]:
        used = measure(
            "storage",
            settings.threads,
            "keras_file",
            rows=2**20 // settings.shrink,
            name=name,
            folder=True,
        )
        return f"`{name}`", *map(report.figure, used.values())

    header = "File", "Save", "`load_weights`"
    report.table(
        "Keras files: added peak memory, in tables", header, map(row, ("m.keras", "m.weights.h5"))
    )


def _export(settings: Settings) -> None:
    result = measure(
        "storage", settings.threads, "large_export", rows=9_000_000 // settings.shrink, folder=True
    )
    size, seconds = _megabytes(result["bytes"]), result["seconds"]
    print(f"\nAn export of {size} takes {seconds:.1f} s, and serves the same rows.")


def run(settings: Settings) -> None:
    for name, job in {
        "ssd": _ssd,
        "prefetch": _prefetch,
        "streams": _streams,
        "checkpoints": _checkpoints,
        "background saves": _background,
        "keras files": _keras_files,
        "export": _export,
    }.items():
        if settings.only.lower() in name:
            job(settings)
