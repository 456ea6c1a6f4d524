"""Runs one contender's cases on request: a line of JSON in, a line of JSON out."""

import importlib
import itertools
import json
import os
import sys
import time
from typing import Any

import numpy as np

from benchmarks.contenders import Case
from benchmarks.workloads import BATCHES, Workload


class Server:
    def __init__(self, contender: str, threads: int) -> None:
        self._module = importlib.import_module(f"benchmarks.contenders.{contender}")
        self._module.use_threads(threads)
        self._case: Case
        self._inputs: dict[str, Any] = {}

    def version(self) -> str:
        return self._module.version()

    def load(self, case: str, workload: dict[str, int], options: dict[str, Any]) -> None:
        self._workload = Workload(**workload)
        self._case = getattr(self._module, case)(self._workload, **options)

    def sample(self, distribution: str, rows: list[int]) -> list[list[list[float]]]:
        """Makes one call. Returns the start of its output and, after a step, these rows."""
        parts = [self._case.call(self._next(distribution))[: len(rows)]]
        if self._case.read is not None:
            parts.append(self._case.read(np.array(rows)))
        return [np.asarray(part).tolist() for part in parts]

    def warm_up(self, distribution: str) -> None:
        """Every batch once: TFRA makes a key's optimizer state on its first step."""
        for _ in range(BATCHES):
            self._case.call(self._next(distribution))

    def time(self, distribution: str, seconds: float) -> list[float]:
        """The milliseconds of each call, for that long and at least two calls."""
        times: list[float] = []
        while len(times) < 2 or sum(times) < 1e3 * seconds:
            inputs = self._next(distribution)
            start = time.perf_counter()
            self._case.call(inputs)
            times.append(1e3 * (time.perf_counter() - start))
        return times

    def measure(self, function: str, options: dict[str, Any]) -> Any:
        """For a figure that is not the time of a repeated call."""
        return getattr(self._module, function)(**options)

    def _next(self, distribution: str) -> Any:
        if distribution not in self._inputs:
            prepared = map(self._case.prepare, self._workload.batches(distribution))
            self._inputs[distribution] = itertools.cycle(list(prepared))
        return next(self._inputs[distribution])


def main() -> None:
    # Libraries print, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    server = Server(sys.argv[1], int(sys.argv[2]))
    for line in sys.stdin:
        method, arguments = json.loads(line)
        print(json.dumps(getattr(server, method)(*arguments)), file=answers, flush=True)


if __name__ == "__main__":
    main()
