"""The inputs that every contender gets. Seeded, so that separate processes make the same ones."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

import numpy as np

BATCHES = 16
TRAFFIC_STEPS = 60
ZIPF_EXPONENT = 1.05


@dataclasses.dataclass(frozen=True)
class Workload:
    rows: int = 4_000_000
    dim: int = 64
    bags: int = 4096
    width: int = 32
    tables: int = 1
    key_stride: int = 0  # 0 gives random 63-bit keys

    @functools.cached_property
    def keys(self) -> np.ndarray:
        """The key that stands for each row in a hash table."""
        if self.key_stride:
            return np.arange(self.rows) * self.key_stride
        return np.random.default_rng(1).integers(0, 2**63 - 1, self.rows)

    def value_chunks(self) -> Iterator[tuple[slice, np.ndarray]]:
        """The starting rows of each table, a piece at a time."""
        rng = np.random.default_rng(2)
        step = 1 + 2**21 // self.dim
        for start in range(0, self.rows, step):
            count = min(step, self.rows - start)
            yield slice(start, start + count), rng.random((count, self.dim), np.float32) - 0.5

    def values(self) -> np.ndarray:
        return np.concatenate([chunk for _, chunk in self.value_chunks()])

    def upstream(self) -> np.ndarray:
        """The gradient of the joined output."""
        shape = self.bags, self.tables * self.dim
        return np.random.default_rng(3).standard_normal(shape, np.float32)

    def batches(self, distribution: str, count: int = BATCHES) -> np.ndarray:
        """Row numbers, [count, tables, bags, width]."""
        rng = np.random.default_rng(4)
        shape = count, self.tables, self.bags, self.width
        if distribution == "zipf":
            cumulative = np.cumsum(np.arange(1.0, self.rows + 1) ** -ZIPF_EXPONENT)
            ranks = np.searchsorted(cumulative, rng.random(shape) * cumulative[-1])
            return np.random.default_rng(5).permutation(self.rows)[ranks]
        uniform = rng.integers(0, self.rows, shape)
        if distribution == "half one key":
            return np.where(rng.random(shape) < 0.5, 1, uniform)
        assert distribution == "uniform", distribution
        return uniform


A = Workload()
B = Workload(rows=1_000_000, dim=16, width=1, tables=26)


def drifting(ranks: int, lifetime: int, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Endless batches of Zipf keys. Each rank passes to a new key every `lifetime` batches."""
    rng = np.random.default_rng(7)
    cumulative = np.cumsum(np.arange(1.0, ranks + 1) ** -ZIPF_EXPONENT)
    births = rng.integers(0, lifetime, ranks)
    for step in itertools.count():
        drawn = np.searchsorted(cumulative, rng.random(shape) * cumulative[-1])
        yield drawn + ranks * ((step + births[drawn]) // lifetime)


@dataclasses.dataclass(frozen=True)
class Traffic:
    """Features of every size, whose keys come and go. No batch repeats."""

    largest: int = 4_000_000
    features: int = 26
    dim: int = 16
    bags: int = 4096
    new_share: float = 0.05

    @property
    def tables(self) -> list[Workload]:
        """Their sizes rise by equal factors, and every fourth feature has several values."""
        sizes = np.rint(np.geomspace(20, self.largest, self.features)).astype(int).tolist()
        return [
            Workload(rows, self.dim, self.bags, width=4 + i // 2 if i % 4 == 1 else 1)
            for i, rows in enumerate(sizes)
        ]

    def upstream(self) -> np.ndarray:
        return Workload(dim=self.dim, bags=self.bags, tables=self.features).upstream()

    def batches(self, count: int) -> tuple[list[list[np.ndarray]], int]:
        """Each batch's keys for each feature, and how many of all those the tables start without.

        Ranks are Zipf. One that a batch draws has first passed to a new key with `new_share`.
        """
        rng, streams, new = np.random.default_rng(8), [], 0
        for table in self.tables:
            keys, stream = table.keys.copy(), []
            for (ranks,) in table.batches("zipf", count):
                drawn = np.unique(ranks)
                passed = drawn[rng.random(len(drawn)) < self.new_share]
                keys[passed] = -1 - rng.integers(0, 2**63 - 1, len(passed))
                new += len(passed)
                stream.append(keys[ranks])
            streams.append(stream)
        return list(map(list, zip(*streams, strict=True))), new


C = Traffic()


# Stands for nothing in the padded cases.
PADDING_ROW = 0


def padded(batch: np.ndarray) -> np.ndarray:
    """Cuts each bag to a random length from half to all of its width, and pads the rest."""
    width = batch.shape[-1]
    lengths = np.random.default_rng(6).integers(width // 2, width + 1, batch.shape[:-1])
    return np.where(np.arange(width) < lengths[..., None], batch, PADDING_ROW)
