"""`top_k` beside faiss, the cost of `random_keys`, and the examples beside their Keras twins."""

import re
import statistics
import subprocess
import sys

import numpy as np

from benchmarks import report
from benchmarks.peers import ROOT, Worker, measure
from benchmarks.race import Settings

_ROWS, _SEEDS = 1_000_000, range(3)


def _search(settings: Settings) -> None:
    def row(count: int) -> list[str]:
        order = "measure", "search", {"count": count, "seconds": 1}
        rounds = [(ours.ask(*order), peer.ask(*order)) for _ in range(2 * settings.rounds)]
        # faiss adds in float32, so it may swap two nearly equal scores.
        assert np.mean(np.equal(*(each["found"] for each in rounds[0]))) > 0.99
        times = (report.figure(statistics.median(r[side]["ms"] for r in rounds)) for side in (0, 1))
        ratios = report.spread([theirs["ms"] / own["ms"] for own, theirs in rounds])
        return [str(count), *times, ratios, report.figure(max(r[0]["peak"] for r in rounds) / 1e6)]

    with Worker("retrieval", settings.threads) as ours, Worker("faiss", settings.threads) as peer:
        for worker in ours, peer:
            worker.ask("measure", "fill", {"rows": _ROWS // settings.shrink})
        report.table(
            f"The best 100 of {_ROWS // settings.shrink:,} keys, beside {peer.ask('version')}",
            ("Queries", "mxrec, ms", "faiss, ms", "Ratio (target 1)", "Extra MB (target 64)"),
            map(row, (1, 16, 256)),
        )


def _draws(settings: Settings) -> None:
    def row(rows: int) -> list[str]:
        times = (
            measure("retrieval", settings.threads, "draws", rows=rows, power=x) for x in (0, 0.75)
        )
        return [f"{rows:,}", *map(report.figure, times)]

    sizes = (size // settings.shrink for size in (10**5, 10**6, 10**7))
    report.table("1,024 random keys, in ms", ("Keys", "Uniform", "Power 0.75"), map(row, sizes))


def _examples(settings: Settings) -> None:
    def row(name: str) -> list[str]:
        def figures(seed: int) -> list[float]:
            command = [sys.executable, f"{ROOT}/examples/{name}.py", "--seed", str(seed)]
            command += ["--movielens", str(settings.movielens)]
            printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
            return list(map(float, re.findall(r": ([\d.]+)$", printed, re.MULTILINE)))

        ours, twin = np.mean(list(map(figures, _SEEDS)), 0).reshape(2, 2)
        return [
            name,
            *(f"{a:.4f} / {b:.4f} = {a / b:.3f}" for a, b in zip(ours, twin, strict=True)),
        ]

    if settings.movielens is None:
        print("\nThe examples need --movielens.")
        return
    title = "The examples over their twins, mean of 3 seeds (target 0.98)"
    report.table(title, ("Example", "Recall@100", "NDCG@100"), map(row, ("retrieval", "sasrec")))


def run(settings: Settings) -> None:
    for name, job in {"search": _search, "draws": _draws, "examples": _examples}.items():
        if settings.only.lower() in name:
            job(settings)
