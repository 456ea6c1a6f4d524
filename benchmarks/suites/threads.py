"""How the core's step gains from threads: real ones, and more that are simulated."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks import report
from benchmarks.peers import ROOT
from benchmarks.race import Settings
from benchmarks.workloads import A


def run(settings: Settings) -> None:
    bazel = Path(sys.executable).with_name("bazel")
    subprocess.run([bazel, "build", "//benchmarks:threads"], cwd=ROOT, check=True)
    simulated = sorted({1, settings.threads, 16, 64})
    arguments = map(str, [A.rows // settings.shrink, settings.threads, *simulated])
    command = [str(ROOT / "bazel-bin/benchmarks/threads"), *arguments]
    # [load, thread count, kind of ids]
    times = np.array(
        [
            np.loadtxt(subprocess.check_output(command, text=True).splitlines())
            for _ in range(settings.loads)
        ]
    )
    milliseconds, gains = np.median(times, 0), np.median(times[:, 1:2] / times, 0)
    names = [f"{settings.threads}, real", *(f"{threads}, simulated" for threads in simulated)]
    rows = (
        [name, *(f"{report.figure(t)} ({report.figure(g)}x)" for t, g in zip(*row, strict=True))]
        for name, *row in zip(names, milliseconds, gains, strict=True)
    )
    title = "A step in ms, and its gain over one thread"
    report.table(title, ("Threads", "All keys new", "Uniform", "Zipf"), rows)
