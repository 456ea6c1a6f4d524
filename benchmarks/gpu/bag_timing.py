"""Times the bags beside PyTorch's `embedding_bag`, in float32."""

import dataclasses

import torch

from benchmarks.gpu.kernels import Case, Kernels
from benchmarks.gpu.timing import BAG_SIZE, draw, seconds, verdict

_ROWS, _DIM, _BAGS = 4_000_000, 128, 65_536
_LONG_BAGS = 8


@dataclasses.dataclass(frozen=True)
class _Race:
    ours: float  # seconds
    theirs: float


def run(kernels: Kernels, device: str, shrink: int) -> None:
    rows, bags = _ROWS // shrink, _BAGS // shrink
    matrix = torch.randn(rows, _DIM, device=device)
    copy = torch.empty_like(matrix)
    bandwidth = 2 * matrix.nbytes / seconds(lambda: copy.copy_(matrix), device)
    print(f"\n{rows:,} x {_DIM} float32, {bags:,} bags of {BAG_SIZE}.")
    print(f"Memory bandwidth, from copying the matrix: {bandwidth / 1e9:,.0f} GB/s.\n")
    print("| Ids | Pass | mxrec, ms | PyTorch, ms | Speed-up | Target | Share of bandwidth |")
    print("|---|---|---|---|---|---|---|")

    uniform = draw("uniform", rows, (bags, BAG_SIZE), device)
    hot = torch.where(torch.rand(uniform.shape, device=device) < 0.5, rows // 2, uniform)
    long = uniform.view(_LONG_BAGS, -1)
    # Each with its targets, forward and backward.
    cases = {
        "uniform": (Case(matrix, uniform), 1.2, 2),
        "uniform, with offsets": (
            Case(matrix, uniform.flatten(), torch.arange(bags) * BAG_SIZE),
            1.2,
            2,
        ),
        "Zipf": (Case(matrix, draw("Zipf", rows, uniform.shape, device)), 1.2, 2),
        "half are one id": (Case(matrix, hot), 1, 1),
        f"in {_LONG_BAGS} bags": (Case(matrix, long), 1, 1),
        f"in {_LONG_BAGS} bags, mean": (Case(matrix, long, mode="mean"), 1, 1),
    }
    for ids, (case, *targets) in cases.items():
        # The least that any method reads and writes.
        least = case.indices.nbytes + (case.bags + len(case.indices.unique())) * matrix[0].nbytes
        races = zip(("forward", "backward"), _races(kernels, case, device), targets, strict=True)
        for name, race, target in races:
            ratio = race.theirs / race.ours
            print(
                f"| {ids} | {name} | {race.ours * 1e3:.3f} | {race.theirs * 1e3:.3f} "
                f"| {ratio:.2f} | {verdict(ratio, target)} | {least / race.ours / bandwidth:.0%} |"
            )


def _races(kernels: Kernels, case: Case, device: str) -> list[_Race]:
    offsets = None if case.offsets is None else case.offsets.to(device)
    upstream = case.empty(case.bags, case.dim).normal_()

    def theirs(matrix: torch.Tensor, sparse: bool = False) -> torch.Tensor:
        return torch.nn.functional.embedding_bag(
            case.indices, matrix, offsets, mode=case.mode, sparse=sparse
        )

    def their_backward(sparse: bool) -> float:
        matrix = case.matrix.detach().requires_grad_()
        out = theirs(matrix, sparse)

        def backward() -> torch.Tensor:
            (gradient,) = torch.autograd.grad(out, matrix, upstream, retain_graph=True)
            return gradient.coalesce() if sparse else gradient

        return seconds(backward, device)

    pooled = kernels.pool(case)
    forward = seconds(lambda: kernels.pool(case, for_gradient=False), device)
    backward = seconds(lambda: kernels.matrix_gradient(case, pooled, upstream), device)
    return [
        _Race(forward, seconds(lambda: theirs(case.matrix), device)),
        _Race(backward, min(their_backward(False), their_backward(True))),
    ]
