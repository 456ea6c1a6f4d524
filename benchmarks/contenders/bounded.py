"""mxrec's measurements of tables that evict when full. Each returns named figures."""

import collections
import itertools
import statistics
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks import workloads
from benchmarks.contenders._tensorflow import call_times, training_step, use_threads
from benchmarks.contenders.ours import new_layer
from benchmarks.workloads import A, Workload

__all__ = ["use_threads"]

POLICIES = "lru", "lfu"


def _new_keys() -> Iterator[np.ndarray]:
    first = np.arange(A.bags * A.width).reshape(A.bags, A.width)
    return (first + step * first.size for step in itertools.count())


def evicting_steps(bound: int, ids: str, steps: int) -> dict[str, Any]:
    """The tables take turns with the same batches, once the bounded ones are full."""
    drifting = workloads.drifting(4 * bound, 200, (A.bags, A.width))
    batches = map(tf.constant, _new_keys() if ids == "new" else drifting)
    layers = {p: new_layer(A.dim, when_full=p, device_vocabulary_size=bound) for p in POLICIES}
    layers["unbounded"] = new_layer(A.dim)
    calls = {name: training_step(A, x, x, keras.optimizers.SGD()) for name, x in layers.items()}
    while layers["lru"].table.stats()["evicted"] < bound // 4:
        batch = next(batches)
        for call in calls.values():
            call(batch)
    before = layers["lru"].table.stats()["evicted"]
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(steps // 10):
        turn = list(itertools.islice(batches, 10))
        for name, call in calls.items():
            times[name] += call_times(call, turn)
    return {
        "medians": {name: statistics.median(each) for name, each in times.items()},
        "means": {name: statistics.mean(each) for name, each in times.items()},
        "evicted": (layers["lru"].table.stats()["evicted"] - before) / steps,
    }


class _ExactLru:
    def __init__(self, bound: int) -> None:
        self.bound = bound
        self.keys: collections.OrderedDict[int, None] = collections.OrderedDict()

    def use(self, batch: list[int]) -> None:
        for key in batch:
            self.keys[key] = None
            self.keys.move_to_end(key)
        while len(self.keys) > self.bound:
            self.keys.popitem(last=False)


class _ExactLfu:
    """Counts never age, and go with their keys. Of equal counts, the least recent leaves."""

    def __init__(self, bound: int) -> None:
        self.bound = bound
        self.keys: dict[int, int] = {}

    def use(self, batch: list[int]) -> None:
        own = {key: self.keys.pop(key, 0) + n for key, n in collections.Counter(batch).items()}
        excess = max(0, len(self.keys) + len(own) - self.bound)
        for key in sorted(self.keys, key=self.keys.__getitem__)[:excess]:
            del self.keys[key]
        self.keys |= own


def hit_rates(bound: int, lifetime: int, steps: int) -> dict[str, float]:
    """The share of ids that had a row before their step, in the second half of the steps."""
    shape = Workload(dim=1, bags=64)
    layers = {p: new_layer(1, when_full=p, device_vocabulary_size=bound) for p in POLICIES}
    calls = [training_step(shape, x, x, keras.optimizers.SGD()) for x in layers.values()]
    exact: dict[str, _ExactLru | _ExactLfu] = {"lru": _ExactLru(bound), "lfu": _ExactLfu(bound)}
    hits = collections.defaultdict(list)
    batches = workloads.drifting(50 * bound, lifetime, (shape.bags, shape.width))
    for batch in itertools.islice(batches, steps):
        ids = batch.ravel().tolist()
        for policy, call in zip(POLICIES, calls, strict=True):
            hits[policy].append(np.mean(layers[policy].table.contains(batch)))
            hits[f"exact {policy}"].append(np.mean([key in exact[policy].keys for key in ids]))
            call(tf.constant(batch))
            exact[policy].use(ids)
    return {name: float(np.mean(shares[steps // 2 :])) for name, shares in hits.items()}
