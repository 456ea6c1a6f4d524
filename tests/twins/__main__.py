"""Runs the programs of many seeds, prints those that fail, and counts the outcomes.

It runs under mpirun too.
"""

import argparse
import collections
import gc
import multiprocessing
import os
import pprint
import sys
import time
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

from . import programs, ranks, running

gc.freeze()  # as in conftest.py

# TensorFlow never frees some of what it traces, so each process runs only this many.
PROGRAMS_A_PROCESS = 100


def outcomes(seeds):
    if ranks.RANKS > 1:
        yield from map(running.run_seed, seeds)
        return
    seeds = collections.deque(seeds)
    while seeds:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            for _ in range(min(len(seeds), PROGRAMS_A_PROCESS)):
                seed = seeds.popleft()
                try:
                    yield process.submit(running.run_seed, seed).result()
                except BrokenProcessPool:
                    yield running.Outcome(programs.draw(seed), failure="The process died.")
                    break


def main():
    parser = argparse.ArgumentParser("python -m tests.twins", description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int, help="how many seeds")
    arguments = parser.parse_args()
    if (count := arguments.count) < 1:
        parser.error("count must be positive")
    start, failed, causes = time.monotonic(), [], collections.Counter()
    refused = done = actions = 0
    for outcome in outcomes(range(arguments.first, arguments.first + count)):
        program = outcome.program
        done, actions = done + outcome.done, actions + len(program.actions)
        if outcome.failure:
            failed.append(program.seed)
            print(f"Seed {program.seed} failed.", pprint.pformat(program, width=100), sep="\n")
            print(outcome.failure, flush=True)
        elif outcome.refusals:
            refused += 1
            causes.update(outcome.refusals)
    if ranks.RANK > 0:
        return False
    print(f"equal: {count - refused - len(failed)} of {count}")
    print(f"refused in part, and else equal: {refused} ({refused / count:.1%})")
    for cause, times in causes.most_common():
        print(f"  {cause}: {times}")
    print(f"failed: {len(failed)}", *([failed] if failed else []))
    print(f"actions run: {done} of {actions} ({done / actions:.1%})")
    print(f"seconds a program: {(time.monotonic() - start) / count:.2f}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
