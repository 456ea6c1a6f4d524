"""Finds each link's transport, and measures what each transport can do."""

import itertools
import os
import socket
from collections.abc import Sequence

import numpy as np

from mxrec._comm.pairwise import Exchange
from mxrec._comm.world import World

_OP = "profiler probe"
_SIZES = [2**power for power in range(12, 24)]
_REPEATS = 3
# With several links, a slow one does not become the standard.
_LINKS = 3
# A link gets no larger size once one takes this long.
_LONG_NS = 30_000_000


def find_hosts(world: World) -> list[str | None]:
    """Each rank's host, or None for a rank that may not use shared memory."""
    setting = os.environ.get("OMPI_MCA_btl") or "^"  # noqa: SIM112 (Open MPI's spelling)
    is_named = not {"sm", "vader"}.isdisjoint(setting.lstrip("^").split(","))
    shares_memory = is_named != setting.startswith("^")
    return world.all_gather(_OP, socket.gethostname() if shares_memory else None)


def transport(hosts: Sequence[str | None], source: int, target: int) -> str:
    if source == target:
        return "LOCAL"
    return "SHM" if hosts[source] is not None and hosts[source] == hosts[target] else "TCP"


def measure(world: World, hosts: Sequence[str | None]) -> dict[str, list[tuple[int, int]]]:
    """For each transport in use, sizes in bytes with their best times in nanoseconds."""
    curves = {}
    for name in "SHM", "TCP":
        links = (
            (source, target)
            for offset in range(1, world.size)
            for source in range(world.size)
            if transport(hosts, source, target := (source + offset) % world.size) == name
        )
        best: dict[int, int] = {}
        for source, target in itertools.islice(links, _LINKS):
            for size in _SIZES:
                time = _best_time(world, source, target, size)
                best[size] = min(time, best.get(size, time))
                if time > _LONG_NS:
                    break
        if best:
            curves[name] = sorted(best.items())
    return curves


class _Stopwatch:
    def __init__(self) -> None:
        self.iteration = 0
        self.times: list[int] = []

    def add(self, exchange: Exchange) -> None:
        self.times += [transfer.transit_ns for transfer in exchange.transfers]


def _best_time(world: World, source: int, target: int, size: int) -> int:
    """Times one link as a recording would, while the other ranks are idle."""
    outgoing = [np.empty(0, np.uint8)] * world.size
    if world.rank == source:
        outgoing[target] = np.ones(size, np.uint8)
    stopwatch = world.channel.recorder = _Stopwatch()
    try:
        for _ in range(_REPEATS):
            world.all_to_all(_OP, outgoing)
    finally:
        world.channel.recorder = None
    return min(itertools.chain(*world.all_gather(_OP, stopwatch.times)))
