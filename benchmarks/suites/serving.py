"""Deltas into a live model, and an export beside the live table."""

import statistics
from typing import Any

from benchmarks import report
from benchmarks.peers import measure
from benchmarks.race import Settings

_ROWS = 2_000_000
# Each with the bytes of its key and row.
_EXPORTS: dict[str, tuple[int, dict[str, Any]]] = {
    "float32": (72, {}),
    "bfloat16": (40, {"row_dtype": "bfloat16"}),
    "int8": (32, {"quantize": "int8"}),
    "float32, ragged ids": (72, {"ragged": True}),
}


def _milliseconds(seconds: list[float]) -> str:
    return report.spread([1e3 * each for each in seconds])


def _deltas(settings: Settings) -> None:
    rows = _ROWS // settings.shrink
    sizes = [100, rows // 200, rows // 10]
    found = measure("serving", settings.threads, "deltas", rows=rows, sizes=sizes, folder=True)
    full = statistics.median(found["full"])

    def row(label: str, seconds: list[float], waits: list[float] | None = None) -> list[str]:
        share = f"{statistics.median(seconds) / full:.2%}"
        return [label, _milliseconds(seconds), share, _milliseconds(waits) if waits else ""]

    report.table(
        f"Restoring into a server of {rows:,} rows",
        ("Restore", "ms", "Of a full one", "Slowest request meanwhile, ms"),
        [
            row("Full", found["full"]),
            row("Nothing new", found["none"]),
            *(
                row(f"Delta of {size:,} rows", *times)
                for size, times in zip(sizes, found["deltas"], strict=True)
            ),
        ],
    )
    print(
        "\nA key takes {:.1f} bytes with Adagrad's state, and {:.1f} without.".format(
            *found["bytes"]
        )
    )


def _exports(settings: Settings) -> None:
    rows = _ROWS // settings.shrink

    def row(label: str) -> list[str]:
        payload, options = _EXPORTS[label]
        found = measure("serving", settings.threads, "export", rows=rows, folder=True, **options)
        return [
            label,
            report.figure(statistics.median(live for live, _ in found["uniform"])),
            *(report.spread([b / a for a, b in found[ids]]) for ids in ("uniform", "zipf")),
            report.figure(found["bytes"] / rows - payload),
            report.figure(found["seconds"]),
            report.figure(found["peak"] / found["bytes"]),
        ]

    header = "Rows", "Live, ms", "Uniform", "Zipf", "Index, bytes a key", "Writing, s"
    report.table(
        f"An export of {rows:,} rows: its time for a request over the live table's",
        (*header, "Added peak memory, in exports"),
        map(row, _EXPORTS),
    )


def run(settings: Settings) -> None:
    for name, job in {"deltas": _deltas, "exports": _exports}.items():
        if settings.only.lower() in name:
            job(settings)
