"""Times contenders on one workload in alternating rounds, after checking that they agree."""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks.peers import Worker
from benchmarks.workloads import Workload

_SAMPLED_ROWS = 256


@dataclasses.dataclass(frozen=True)
class Settings:
    threads: int = 2
    rounds: int = 7
    seconds: float = 0.3  # a contender a round
    shrink: int = 1  # divides the number of rows, to try the benchmark out
    only: str = ""  # selects jobs by part of their name


@dataclasses.dataclass(frozen=True)
class Entry:
    label: str
    contender: str
    case: str
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    target: float | None = None  # the least that its time should be, as a multiple of the first's
    # "all": its results must match the first entry's. "single": only in rows that a step names
    # once. "none": it does another job.
    agrees: str = "all"
    threads: int | None = None
    environment: dict[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Timing:
    entry: Entry
    distribution: str
    rounds: list[float]  # each round's median, in milliseconds

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)

    def ratios(self, ours: "Timing") -> list[float]:
        return [theirs / mine for theirs, mine in zip(self.rounds, ours.rounds, strict=True)]


def race(
    entries: Sequence[Entry], workload: Workload, distributions: Sequence[str], settings: Settings
) -> list[list[Timing]]:
    """Returns, for each distribution, each entry's timing."""
    workload = dataclasses.replace(workload, rows=workload.rows // settings.shrink)
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(Worker(e.contender, e.threads or settings.threads, **e.environment))
            for e in entries
        ]
        for entry, worker in zip(entries, workers, strict=True):
            worker.ask("load", entry.case, dataclasses.asdict(workload), entry.options)
        _check_agreement(entries, workers, workload, distributions)
        results = []
        for distribution in distributions:
            timings = [Timing(entry, distribution, []) for entry in entries]
            for _ in range(settings.rounds):
                for timing, worker in zip(timings, workers, strict=True):
                    time.sleep(0.05)  # lets the last contender's threads stop spinning
                    times = worker.ask("time", distribution, settings.seconds)
                    timing.rounds.append(statistics.median(times))
            results.append(timings)
        return results


def _check_agreement(
    entries: Sequence[Entry],
    workers: list[Worker],
    workload: Workload,
    distributions: Sequence[str],
) -> None:
    named = np.zeros(workload.rows, int)
    for distribution in distributions:
        batch = workload.batches(distribution)[0, 0].ravel()
        np.add.at(named, batch, 1)
        rows = batch[: min(_SAMPLED_ROWS, workload.bags)]
        samples = [
            np.reshape(worker.ask("sample", distribution, rows.tolist()), (len(rows), -1))
            for worker in workers
        ]
        for entry, sample in zip(entries, samples, strict=True):
            if entry.agrees != "none":
                kept = named[rows] == 1 if entry.agrees == "single" else slice(None)
                message = f"{entry.label} disagrees on {distribution} ids"
                np.testing.assert_allclose(
                    sample[kept], samples[0][kept], 1e-3, 1e-3, True, message
                )
