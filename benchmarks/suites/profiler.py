"""What recording adds to the exchanges of a training step, on two ranks."""

import contextlib
import importlib.util
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import report
from benchmarks.peers import mpirun
from benchmarks.race import Settings

_KEYS_A_PEER = 100, 2_000, 20_000
_ROW_BYTES = 64 * 4
_DENSE_WEIGHTS = 100_000
_TRANSPORTS = {"SHM": "self,sm", "TCP": "self,tcp"}


def _time_steps(rounds: int, seconds: float, directory: Path) -> None:
    """Runs on each rank. Rank 0 prints, for each size, each round's median off and on."""
    from mxrec import profiler
    from mxrec._comm.world import current_world

    world = current_world()
    assert world is not None
    dense = np.ones(_DENSE_WEIGHTS, np.float32)

    def median_ms(keys: int, steps: int) -> float:
        sizes = {"keys": 8 * keys, "rows": _ROW_BYTES * keys, "gradients": _ROW_BYTES * keys}
        messages = {op: [np.ones(size, np.uint8)] * world.size for op, size in sizes.items()}
        times = []
        for _ in range(steps):
            start = time.perf_counter()
            for op, outgoing in messages.items():
                world.all_to_all(op, outgoing)
            world.all_reduce("dense all-reduce", dense)
            times.append(time.perf_counter() - start)
        return 1e3 * statistics.median(times)

    for keys in _KEYS_A_PEER:
        steps = world.all_gather("steps", max(5, round(1e3 * seconds / median_ms(keys, 5))))[0]
        off: list[float] = []
        on: list[float] = []
        for _ in range(rounds):
            for medians, context in (
                (off, contextlib.nullcontext()),
                (on, profiler.record(directory)),
            ):
                with context:
                    medians.append(median_ms(keys, steps))
        if world.rank == 0:
            written = (directory / "rank-0.jsonl").stat().st_size / steps
            print(json.dumps([keys, off, on, written]))


def _rows(transport: str, settings: Settings) -> list[list[str]]:
    with tempfile.TemporaryDirectory() as directory:
        arguments = settings.loads * settings.rounds, settings.seconds, directory
        printed = mpirun(2, _TRANSPORTS[transport], __name__, *arguments)
    rows = []
    for keys, off, on, written in map(json.loads, printed.splitlines()):
        added = [after - before for before, after in zip(off, on, strict=True)]
        figures = [*map(statistics.median, (off, on, added)), written]
        rows.append([transport, f"{keys:,}", *map(report.figure, figures)])
    return rows


def run(settings: Settings) -> None:
    if importlib.util.find_spec("mpi4py") is None:
        print("\nThe cost of recording is not measured: it needs the extra `mpi`.")
        return
    report.table(
        "Recording a step's four exchanges on 2 ranks",
        ("Transport", "Keys to each rank", "Off, ms", "On, ms", "Added, ms", "Trace, bytes a rank"),
        (row for transport in _TRANSPORTS for row in _rows(transport, settings)),
    )


if __name__ == "__main__":
    _time_steps(int(sys.argv[1]), float(sys.argv[2]), Path(sys.argv[3]))
