"""What the timings of bags and of tables share."""

import statistics
import time
from collections.abc import Callable

import torch

BAG_SIZE = 32


def seconds(call: Callable[[], object], device: str) -> float:
    """The median time of a call, from an idle device until it is done with that call."""
    warm_up, least, most, patience = 3, 5, 100, 0.3
    times: list[float] = []
    while len(times) < warm_up + least or (len(times) < most and sum(times) < patience):
        start = time.perf_counter()
        call()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm_up:])


def draw(kind: str, rows: int, shape: tuple[int, ...], device: str) -> torch.Tensor:
    """Row numbers that are "uniform" or "Zipf"."""
    if kind == "uniform":
        return torch.randint(rows, shape, device=device)
    # Log-uniform ranks: Zipf's law with exponent 1.
    ranks = (rows ** torch.rand(shape, device=device, dtype=torch.float64)).long() - 1
    return torch.randperm(rows, device=device)[ranks]


def verdict(figure: float, target: float) -> str:
    return f"{target:g}, {'met' if figure >= target else '**missed**'}"
