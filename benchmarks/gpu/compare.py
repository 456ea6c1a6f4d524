"""Checks the kernels against PyTorch, in float64, on random cases."""

import dataclasses
import itertools
import random
from collections.abc import Iterator

import torch

from benchmarks.gpu.kernels import MATRIX_TYPES, MODES, Case, KernelError, Kernels, Tensors


def run(kernels: Kernels, device: str) -> int:
    """Returns the number of cases, or raises at the first that fails."""
    torch.manual_seed(0)
    cases = 0
    for case in _cases(random.Random(0), device):
        try:
            _check_results(kernels, case)
            _check_errors(kernels, case)
        except Exception:
            print(f"Case {cases} failed: {_summary(case)}")
            raise
        cases += 1
    return cases


def _summary(case: Case) -> str:
    return ", ".join(
        f"{name}={value.dtype}{list(value.shape)}" if torch.is_tensor(value) else f"{name}={value}"
        for name, value in vars(case).items()
    )


def _cases(rng: random.Random, device: str) -> Iterator[Case]:
    flags = (False, True)
    kinds = itertools.product(MATRIX_TYPES, (torch.int32, torch.int64), MODES, flags, flags, flags)
    for matrix_type, index_type, mode, weighted, padded, ragged in kinds:
        if weighted and mode == "max":
            continue
        rows, dim = rng.choice([1, 7, 300, 70_000]), rng.choice([1, 3, 4, 8, 20, 64, 128, 130])
        # The largest takes CUB past its one-block sort, and a hot row through three levels of sums.
        bags = rng.choice([1, 5, 40, 40, 700, 700, 12_000])
        offsets, shape = None, [bags, rng.choice([1, 3, 32])]
        if ragged:
            sizes = torch.randint(40, (bags,)) * (torch.rand(bags) < 0.8)
            sizes[rng.randrange(bags)] += 1
            offsets, shape = sizes.cumsum(0) - sizes, [int(sizes.sum())]
        hot = rng.randrange(rows)
        indices = torch.where(torch.rand(shape) < 0.4, hot, torch.randint(rows, shape))
        # Some matrices start at an address that rules out 16-byte loads.
        skipped = rng.choice([0, 0, 0, 1])
        values = torch.randn(skipped + rows * dim, device=device).to(matrix_type)
        yield Case(
            values[skipped:].view(rows, dim),
            indices.to(device, index_type),
            offsets,
            mode,
            weights=torch.rand(shape, device=device) + 0.5 if weighted else None,
            padding=rng.choice([hot, 0]) if padded else None,
            by_frequency=mode != "max" and rng.random() < 0.3,
        )


def _expected(case: Case, upstream: torch.Tensor) -> Tensors:
    device = case.matrix.device
    indices = case.indices.flatten().long()
    starts = torch.arange(case.bags) * case.indices.shape[-1]
    offsets = (starts if case.offsets is None else case.offsets).to(device)
    bag_of_id = torch.bucketize(torch.arange(len(indices), device=device), offsets, right=True) - 1
    kept = indices != (-1 if case.padding is None else case.padding)
    sizes = torch.bincount(bag_of_id[kept], minlength=case.bags)
    matrix = case.matrix.double().requires_grad_()
    weights = None if case.weights is None else case.weights.flatten().double().requires_grad_()

    # PyTorch has no sqrtn and no weighted mean: they are its sum, divided.
    divided = case.mode == "sqrtn" or (case.mode == "mean" and weights is not None)
    mode = 0 if divided else ("sum", "mean", "max").index(case.mode)
    out, _, _, winning_rows = torch.embedding_bag(
        matrix, indices, offsets, False, mode, False, weights, False, case.padding
    )
    if divided:
        power = 2 if case.mode == "sqrtn" else 1
        terms = kept.double() if weights is None else kept * weights**power
        totals = out.new_zeros(case.bags).index_add(0, bag_of_id, terms)
        out = out / torch.where(sizes > 0, totals, 1)[:, None] ** (1 / power)
    out.backward(upstream.double())

    rows, counts = indices[kept].unique(return_counts=True)
    expected = {
        "out": out.detach(),
        "bag_of_id": bag_of_id,
        "bag_sizes": sizes,
        "slice_rows": rows,
        "slice_values": matrix.grad[rows] / (counts[:, None] if case.by_frequency else 1),
    }
    if case.mode == "max":
        expected["winning_rows"] = torch.where(sizes[:, None] > 0, winning_rows, -1)
    if weights is not None:
        expected["weights_gradient"] = weights.grad.view(case.indices.shape)
    return expected


def _actual(kernels: Kernels, case: Case, upstream: torch.Tensor) -> Tensors:
    pooled = kernels.pool(case)
    actual = {"out": pooled["out"]} | kernels.describe(case, pooled)
    if case.weights is not None:
        actual["weights_gradient"] = kernels.weights_gradient(case, pooled, upstream)
    return actual | kernels.matrix_gradient(case, pooled, upstream)


def _check_results(kernels: Kernels, case: Case) -> None:
    upstream = case.empty(case.bags, case.dim).normal_()
    actual, expected = _actual(kernels, case, upstream), _expected(case, upstream)
    for name, value in expected.items():
        # A float32 sum errs by a share of its terms' size, which the largest result stands for.
        size = float(value.abs().max()) if value.numel() > 0 else 0
        tolerance = 2e-5 * (1 + size) if value.is_floating_point() else 0
        pair = {name: actual[name].to(value.dtype)}, {name: value}
        torch.testing.assert_close(*pair, rtol=0, atol=tolerance)
    again = _actual(kernels, case, upstream) | kernels.pool(case, for_gradient=False)
    torch.testing.assert_close(again, actual, rtol=0, atol=0)


def _check_errors(kernels: Kernels, case: Case) -> None:
    last = case.indices.numel() - 1
    for bad in (-1, len(case.matrix), torch.iinfo(case.indices.dtype).max):
        indices = case.indices.clone()
        indices.view(-1)[last] = bad
        spoiled = dataclasses.replace(case, indices=indices)
        _check_refused(kernels, spoiled, f"indices[{last}] is {bad},")
    if case.offsets is not None:
        spoiled = dataclasses.replace(case, offsets=torch.tensor([0, last + 2]))
        _check_refused(kernels, spoiled, f"offsets[1] is {last + 2},")


def _check_refused(kernels: Kernels, case: Case, words: str) -> None:
    try:
        kernels.pool(case)
    except KernelError as error:
        if words in str(error):
            return
        raise
    raise AssertionError(f"Expected an error with the words {words!r}.")
