"""Times contenders on one workload in alternating rounds, after checking that they agree."""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers import Worker
from benchmarks.workloads import Workload

_SAMPLED_ROWS = 256


@dataclasses.dataclass(frozen=True)
class Settings:
    threads: int = 2
    loads: int = 2  # how often each contender starts anew
    rounds: int = 3  # for each load
    seconds: float = 0.25  # a contender a round
    shrink: int = 1  # divides the number of rows, to try the benchmark out
    only: str = ""  # selects jobs by part of their name
    chart: Path | None = None
    movielens: Path | None = None


@dataclasses.dataclass(frozen=True)
class Entry:
    label: str
    contender: str
    case: str
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    # The least that its time should be, as a multiple of the first's: for all ids, or for uniform
    # and Zipf ones.
    target: float | tuple[float, float] | None = None
    # "all": its results must match the first entry's. "single": only in rows that a step names
    # once. "none": it does another job.
    agrees: str = "all"
    # Entries with one label are a peer's ways to do the job, of which the fastest counts.
    way: str = ""


@dataclasses.dataclass(frozen=True)
class Timing:
    entry: Entry
    distribution: str
    rounds: list[float]  # each round's median, in milliseconds

    @property
    def target(self) -> float | None:
        target = self.entry.target
        return target[self.distribution == "zipf"] if isinstance(target, tuple) else target

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)

    def ratios(self, ours: "Timing") -> list[float]:
        return [theirs / mine for theirs, mine in zip(self.rounds, ours.rounds, strict=True)]


def fastest(timings: list[Timing], label: str) -> Timing:
    return min((t for t in timings if t.entry.label == label), key=lambda timing: timing.median)


def race(
    entries: Sequence[Entry], workload: Workload, distributions: Sequence[str], settings: Settings
) -> list[list[Timing]]:
    """Returns, for each distribution, each entry's timing."""
    workload = dataclasses.replace(workload, rows=workload.rows // settings.shrink)
    shape = dataclasses.asdict(workload)
    results = [[Timing(entry, ids, []) for entry in entries] for ids in distributions]
    # Where its memory happens to lie changes a contender's speed, so it gets several tries.
    for load in range(settings.loads):
        with _started(entries, settings) as workers:
            with ThreadPoolExecutor(settings.threads) as pool:
                list(
                    pool.map(lambda e, w: w.ask("load", e.case, shape, e.options), entries, workers)
                )
            if load == 0:
                _check_agreement(entries, workers, workload, distributions)
            for ids, timings in zip(distributions, results, strict=True):
                for worker in workers:
                    worker.ask("warm_up", ids)
                for _ in range(settings.rounds):
                    for timing, worker in zip(timings, workers, strict=True):
                        time.sleep(0.05)  # lets the last contender's threads stop spinning
                        times = worker.ask("time", ids, settings.seconds)
                        timing.rounds.append(statistics.median(times))
    return results


def race_once(entries: Sequence[Entry], ids: str, settings: Settings) -> list[list[Timing]]:
    """For jobs that set themselves up and return their own milliseconds: one round a load."""
    timings = [Timing(entry, ids, []) for entry in entries]
    for _ in range(settings.loads):
        for timing in timings:
            with Worker(timing.entry.contender, settings.threads) as worker:
                options = {"shrink": settings.shrink, **timing.entry.options}
                timing.rounds.append(worker.ask("measure", timing.entry.case, options))
    return [timings]


@contextlib.contextmanager
def _started(entries: Sequence[Entry], settings: Settings) -> Iterator[list[Worker]]:
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Worker(e.contender, settings.threads)) for e in entries]


def _check_agreement(
    entries: Sequence[Entry],
    workers: list[Worker],
    workload: Workload,
    distributions: Sequence[str],
) -> None:
    named = np.zeros(workload.rows, int)
    for distribution in distributions:
        batch = workload.batches(distribution)[0, -1]
        plain_bags = ~(named[batch[:_SAMPLED_ROWS]] > 1).any(axis=1)
        np.add.at(named, batch, 1)
        rows = batch.ravel()[: min(_SAMPLED_ROWS, workload.bags)]
        ours = None
        for entry, worker in zip(entries, workers, strict=True):
            if entry.agrees == "none":
                continue
            sample = list(map(np.array, worker.ask("sample", distribution, rows.tolist())))
            ours = ours or sample
            comparable = plain_bags, named[rows] == 1
            for mine, theirs, single in zip(ours, sample, comparable, strict=False):
                kept = single if entry.agrees == "single" else slice(None)
                message = f"{entry.label} disagrees on {distribution} ids"
                np.testing.assert_allclose(theirs[kept], mine[kept], 1e-3, 1e-3, err_msg=message)
