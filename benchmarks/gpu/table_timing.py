"""Times a table's lookups, and its Adagrad step beside PyTorch's sparse one."""

import itertools

import torch

from benchmarks.gpu.kernels import Kernels, Table
from benchmarks.gpu.timing import BAG_SIZE, draw, seconds, verdict

_FIND_KEYS, _FIND_DIM, _FIND_BATCH, _FIND_TARGET = 2**25, 64, 2**20, 3
_ROWS, _STEP_TARGET = 4_000_000, 3
_STEP_SHAPES = (64, 4_096), (128, 65_536)  # dim and bags
# Taken in turn, so that no call finds its rows in the cache.
_BATCHES = 8


def run(kernels: Kernels, device: str, shrink: int) -> None:
    _time_finding(kernels, device, _FIND_KEYS // shrink, _FIND_BATCH // shrink)
    rows = _ROWS // shrink
    print(f"\nA lookup and an Adagrad step, on {rows:,} rows in bags of {BAG_SIZE}.\n")
    print("| Dim | Bags | Ids | mxrec, ms | PyTorch, ms | Speed-up | Target |")
    print("|---|---|---|---|---|---|---|")
    for (dim, bags), kind in itertools.product(_STEP_SHAPES, ("uniform", "Zipf")):
        batches = list(draw(kind, rows, (_BATCHES, bags // shrink, BAG_SIZE), device))
        ours, theirs = _time_steps(kernels, device, rows, dim, batches)
        print(
            f"| {dim} | {bags // shrink:,} | {kind} | {ours * 1e3:.3f} | {theirs * 1e3:.3f} "
            f"| {theirs / ours:.2f} | {verdict(theirs / ours, _STEP_TARGET)} |"
        )


def _keys_of(rows: torch.Tensor) -> torch.Tensor:
    """Distinct, and all over the range of int64."""
    return rows * 0x5851F42D4C957F2D


def _fill(table: Table, rows: int, batch: int, device: str) -> None:
    """With steps whose gradient is zero, which leave the values and the state as they start."""
    zeros = torch.zeros(batch, table.dim, device=device)
    for some in torch.randperm(rows, device=device).split(batch):
        table.step(_keys_of(some)[:, None], zeros[: len(some)])


def _time_finding(kernels: Kernels, device: str, keys: int, batch: int) -> None:
    with Table(kernels, _FIND_DIM) as table:
        _fill(table, keys, batch, device)
        rows = draw("uniform", keys, (_BATCHES, batch, 1), device)
        batches = _keys_of(rows)
        table.step(batches[0], torch.ones(batch, _FIND_DIM, device=device))
        assert bool((table.lookup(batches[0]) < 0).all()), "a key that was trained reads zeros"
        turns = itertools.cycle(batches)
        rate = batch / seconds(lambda: table.lookup(next(turns)), device) / 1e9
    print(
        f"\nOf {keys:,} keys at dim {_FIND_DIM}, a lookup of {batch:,} finds and copies "
        f"{rate:.2f} billion a second. Target: {verdict(rate, _FIND_TARGET)}."
    )


def _time_steps(
    kernels: Kernels, device: str, rows: int, dim: int, batches: list[torch.Tensor]
) -> tuple[float, float]:
    upstream = torch.randn(len(batches[0]), dim, device=device)
    weight = torch.zeros(rows, dim, device=device, requires_grad=True)
    optimizer = torch.optim.Adagrad([weight], lr=0.1, initial_accumulator_value=0.1)

    def their_lookup(ids: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.embedding_bag(ids, weight, mode="sum", sparse=True)

    def their_step(ids: torch.Tensor) -> None:
        optimizer.zero_grad()
        their_lookup(ids).backward(upstream)
        optimizer.step()

    with Table(kernels, dim) as table:
        _fill(table, rows, min(rows, 2**20), device)
        keys = [_keys_of(ids) for ids in batches]
        for ids, own in zip(batches[:2], keys, strict=False):
            their_step(ids)
            table.step(own, upstream)
        expected = their_lookup(batches[0]).detach()
        torch.testing.assert_close(table.lookup(keys[0]), expected, rtol=1e-3, atol=1e-3)
        our_turns, their_turns = itertools.cycle(keys), itertools.cycle(batches)
        ours = seconds(lambda: table.step(next(our_turns), upstream), device)
    return ours, seconds(lambda: their_step(next(their_turns)), device)
