"""Work that all ranks do as one. Outside mpirun, this process is all ranks."""

from collections.abc import Callable
from typing import Any, TypeVar

from mxrec._comm import world as _world

T = TypeVar("T")


def rank_and_size() -> tuple[int, int]:
    world = _world.current()
    return (0, 1) if world is None else (world.rank, world.size)


def gather(op: str, value: Any) -> list[Any]:
    world = _world.current()
    return [value] if world is None else world.gather(op, value)


def on_every_rank(op: str, work: Callable[[], T]) -> T:
    """Runs `work`, and raises on every rank if it raised on any."""
    try:
        result = work()
    except Exception as error:
        gather(op, f"{type(error).__name__}: {error}")
        raise
    for rank, failure in enumerate(gather(op, None)):
        if failure is not None:
            raise RuntimeError(f"{op} failed on rank {rank}. {failure}")
    return result


def on_first_rank(op: str, work: Callable[[], Any]) -> Any:
    """Runs `work` on rank 0, and gives every rank its result, which JSON must be able to carry."""
    result = on_every_rank(op, work if rank_and_size()[0] == 0 else lambda: None)
    return gather(op, result)[0]
