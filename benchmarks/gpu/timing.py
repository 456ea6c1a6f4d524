"""Times the kernels beside PyTorch's `embedding_bag`, in mode sum and float32."""

import dataclasses
import statistics
import time
from collections.abc import Callable

import torch

from benchmarks.gpu.kernels import Case, Kernels

_BAG_SIZE = 32
_FORWARD_TARGET, _BACKWARD_TARGET = 1.0, 1.5


@dataclasses.dataclass(frozen=True)
class _Race:
    name: str
    ours: float  # seconds
    theirs: float
    target: float
    bytes: int  # the least that any method reads and writes


def run(kernels: Kernels, device: str, rows: int, dim: int, bags: int) -> None:
    matrix = torch.randn(rows, dim, device=device)
    copy = torch.empty_like(matrix)
    bandwidth = 2 * matrix.nbytes / _seconds(lambda: copy.copy_(matrix), device)
    print(f"{rows:,} x {dim} float32, {bags:,} bags of {_BAG_SIZE}.")
    print(f"Memory bandwidth, from copying the matrix: {bandwidth / 1e9:,.0f} GB/s.\n")
    print("| Ids | Pass | mxrec, ms | PyTorch, ms | Speed-up | Target | Share of bandwidth |")
    print("|---|---|---|---|---|---|---|")

    shape = bags, _BAG_SIZE
    uniform = torch.randint(rows, shape, device=device)
    # Log-uniform ranks: Zipf's law with exponent 1.
    ranks = (rows ** torch.rand(shape, device=device, dtype=torch.float64)).long() - 1
    zipf = torch.randperm(rows, device=device)[ranks]
    cases = {
        "uniform": Case(matrix, uniform),
        "uniform, with offsets": Case(matrix, uniform.flatten(), torch.arange(bags) * _BAG_SIZE),
        "Zipf": Case(matrix, zipf),
    }
    for ids, case in cases.items():
        for race in _races(kernels, case, device):
            ratio = race.theirs / race.ours
            verdict = "met" if ratio >= race.target else "missed"
            print(
                f"| {ids} | {race.name} | {race.ours * 1e3:.3f} | {race.theirs * 1e3:.3f} "
                f"| {ratio:.2f} | {race.target}, {verdict} "
                f"| {race.bytes / race.ours / bandwidth:.0%} |"
            )


def _races(kernels: Kernels, case: Case, device: str) -> list[_Race]:
    offsets = None if case.offsets is None else case.offsets.to(device)
    upstream = case.empty(case.bags, case.dim).normal_()
    distinct = len(case.indices.unique())
    least = case.indices.nbytes + upstream.nbytes + distinct * case.matrix[0].nbytes

    def theirs(matrix: torch.Tensor, sparse: bool = False) -> torch.Tensor:
        return torch.nn.functional.embedding_bag(
            case.indices, matrix, offsets, mode="sum", sparse=sparse
        )

    def their_backward(sparse: bool) -> float:
        matrix = case.matrix.detach().requires_grad_()
        out = theirs(matrix, sparse)

        def backward() -> torch.Tensor:
            (gradient,) = torch.autograd.grad(out, matrix, upstream, retain_graph=True)
            return gradient.coalesce() if sparse else gradient

        return _seconds(backward, device)

    pooled = kernels.pool(case)
    forward = _seconds(lambda: kernels.pool(case, for_gradient=False), device)
    backward = _seconds(lambda: kernels.matrix_gradient(case, pooled, upstream), device)
    their_forward = _seconds(lambda: theirs(case.matrix), device)
    return [
        _Race("forward", forward, their_forward, _FORWARD_TARGET, least),
        _Race("backward, against dense", backward, their_backward(False), _BACKWARD_TARGET, least),
        _Race("backward, against sparse", backward, their_backward(True), _BACKWARD_TARGET, least),
    ]


def _seconds(call: Callable[[], object], device: str) -> float:
    """The median time of a call, until the device is done with it."""
    warm_up, rounds = 5, 30
    times = []
    for _ in range(warm_up + rounds):
        start = time.perf_counter()
        call()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm_up:])
