"""Notices a launcher that has bound the ranks to fewer cores than their host has."""

import concurrent.futures
import os
import socket
from collections.abc import Callable
from typing import Any

from mxrec._base import stack
from mxrec._comm import launchers


def warn_of_idle_cores(all_gather: Callable[[str, Any], list[Any]], rank: int) -> None:
    """Every rank calls it, and the first on each host warns."""
    host = socket.gethostname()
    ranks = all_gather("start-up", (host, sorted(os.sched_getaffinity(0))))
    here = {peer: cores for peer, (theirs, cores) in enumerate(ranks) if theirs == host}
    if rank != min(here):
        return
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        allowed = thread.submit(_unbind_thread).result()
    if idle := allowed.difference(*here.values()):
        stack.warn_user(
            f"The {len(here)} rank(s) on {host} are bound to {len(allowed) - len(idle)} of its "
            f"{len(allowed)} CPUs, and the others lie idle. To use them, pass "
            f"{launchers.current().unbinding}."
        )


def _unbind_thread() -> set[int]:
    """Returns all the CPUs that a container or a batch system lets this process have."""
    os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
    return os.sched_getaffinity(0)
