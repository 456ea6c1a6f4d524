"""The index of an export."""

import numpy as np
import pytest

from mxrec._export import perfect_hash

RANDOM = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 20_000)
PATTERNS = {
    "random": RANDOM,
    "counting": np.arange(20_000) - 5,
    "far apart": np.arange(20_000) << 32,
    "a grid": (np.arange(100)[:, None] << 32 | np.arange(200)).ravel(),
    "multiples of the first modulus": (RANDOM >> 20) * 20_011,
    "the ends": np.concatenate([np.arange(10_000) + -(2**63), 2**63 - 1 - np.arange(10_000)]),
}


@pytest.mark.parametrize("pattern", PATTERNS)
def test_each_key_has_a_slot_of_its_own_in_little_memory(pattern):
    for count in [*range(40), 1000, 20_000]:
        keys = PATTERNS[pattern][:count]
        found = perfect_hash.build(keys)
        slots = found.slots_of(keys)
        assert len(set(slots.tolist())) == count
        assert ((slots >= 0) & (slots < found.slots)).all()
    assert found.offsets.nbytes <= 8.01 * count
    assert found.slots <= 1.01 * count
    np.testing.assert_array_equal(perfect_hash.build(keys[::-1]).offsets, found.offsets)
