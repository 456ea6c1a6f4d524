"""Gives each key of a fixed set a slot of its own, which one probe of ordinary ops finds.

A key's slot is `(key % slots + offsets[key % buckets]) % slots`. Each bucket of several keys tries
offsets until all of its keys land in free slots. The buckets of one key then take the slots that
are left. This is the scheme known as hash and displace. Both moduli are primes, so that ids in a
pattern spread out, and no step can overflow.
"""

import dataclasses
import itertools
import math
from typing import Any

import numpy as np

# With fewer buckets, or with a larger fraction of the keys in shared buckets, the last shared
# buckets find no free slots.
_BUCKETS_A_KEY = 1.5, 2.0
_MOST_SHARED = 0.6
_MOST_TRIES = 256


@dataclasses.dataclass(frozen=True)
class PerfectHash:
    slots: int  # a few more than there are keys
    offsets: np.ndarray  # one for each bucket, of which there are more than slots

    def slots_of(self, keys: np.ndarray) -> np.ndarray:
        return (keys % self.slots + self.offsets[keys % len(self.offsets)]) % self.slots


def build(keys: np.ndarray) -> PerfectHash:
    """Builds the hash of distinct keys. The result does not depend on their order."""
    rng, slots, count = np.random.default_rng(0), len(keys) - 1, len(keys)
    while True:  # Two tries in three succeed.
        slots = _prime_after(slots)
        buckets = _prime_after(max(slots, int(count * rng.uniform(*_BUCKETS_A_KEY))))
        if (offsets := _place(keys, slots, buckets, rng)) is not None:
            return PerfectHash(slots, offsets)


def _prime_after(number: int) -> int:
    candidates = itertools.count(max(number + 1, 2))
    return next(n for n in candidates if all(n % d for d in range(2, math.isqrt(n) + 1)))


def _place(keys: np.ndarray, slots: int, buckets: int, rng: np.random.Generator) -> Any:
    """Returns each bucket's offset, or None if the keys cannot be placed with these moduli."""
    index: Any = np.int32 if buckets < 2**31 else np.int64
    pairs = (keys % buckets).view(np.uint64)
    pairs *= np.uint64(slots)
    pairs += (keys % slots).view(np.uint64)
    pairs.sort()
    if (pairs[1:] == pairs[:-1]).any():
        return None
    bucket, home = (f(pairs, np.uint64(slots)).astype(index) for f in (np.floor_divide, np.mod))
    del pairs
    edges = np.ones(len(keys) + 1, bool)
    edges[1:-1] = bucket[1:] != bucket[:-1]
    alone = edges[1:] & edges[:-1]
    if len(keys) - np.count_nonzero(alone) > _MOST_SHARED * slots:
        return None

    offsets, owners = np.zeros(buckets, index), np.full(slots, -1, index)
    firsts = np.flatnonzero(edges[:-1] & ~alone)
    sizes = np.flatnonzero(edges[1:] & ~alone) + 1 - firsts
    for size in np.unique(sizes)[::-1]:
        waiting = firsts[sizes == size]
        for _ in range(_MOST_TRIES):
            tried = rng.integers(slots, size=len(waiting))
            wanted = (home[waiting[:, None] + np.arange(size)] + tried[:, None]) % slots
            placed = _take_slots(owners, wanted)
            offsets[bucket[waiting[placed]]] = tried[placed]
            if not len(waiting := waiting[~placed]):
                break
        else:
            return None
    free = np.flatnonzero(owners < 0)[: np.count_nonzero(alone)]
    offsets[bucket[alone]] = (free - home[alone]) % slots
    return offsets


def _take_slots(owners: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Gives each row of `wanted` all of its slots or none. Returns which rows got theirs."""
    rows = np.flatnonzero((owners[wanted] < 0).all(1))
    asked = wanted[rows]
    owners[asked] = rows[:, None]
    won = (owners[asked] == rows[:, None]).all(1)
    owners[asked[~won]] = -1
    owners[asked[won]] = 0
    placed = np.zeros(len(wanted), bool)
    placed[rows[won]] = True
    return placed
