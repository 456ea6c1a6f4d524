"""Work that all ranks do as one. Outside mpirun, this process is all ranks."""

from collections.abc import Callable
from typing import Any, TypeVar

from mxrec._comm.world import current_world

T = TypeVar("T")


def rank_and_size() -> tuple[int, int]:
    """This process's rank and the number of ranks, under any launcher. Alone, they are 0 and 1."""
    world = current_world()
    return (0, 1) if world is None else (world.rank, world.size)


def all_gather(op: str, value: Any) -> list[Any]:
    world = current_world()
    return [value] if world is None else world.all_gather(op, value)


def on_every_rank(op: str, work: Callable[[], T]) -> T:
    """Runs `work`, and raises on every rank if it raised on any."""
    try:
        result = work()
    except Exception as error:
        all_gather(op, f"{type(error).__name__}: {error}")
        raise
    for rank, failure in enumerate(all_gather(op, None)):
        if failure is not None:
            raise RuntimeError(f"{op} failed on rank {rank}. {failure}")
    return result


def on_first_rank(op: str, work: Callable[[], Any]) -> Any:
    """Runs `work` on rank 0, and gives every rank its result, which JSON must be able to carry."""
    result = on_every_rank(op, work if rank_and_size()[0] == 0 else lambda: None)
    return all_gather(op, result)[0]


def report_to_first_rank(op: str, value: Any) -> list[Any]:
    """Gives rank 0 every rank's value, as JSON carries it. The others get only their own.

    If `allows_threads`, one thread may call this while another makes collectives.
    """
    world = current_world()
    return [value] if world is None else world.channel.report(op, value)


def allows_threads() -> bool:
    """False only if the program has started MPI itself, for one thread at a time."""
    world = current_world()
    return world is None or world.channel.allows_threads()
