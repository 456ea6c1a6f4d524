"""The two hashes that stored tables depend on, computed without TensorFlow or the C++ ops."""

import numpy as np

_MASK = 2**64 - 1
# The constants of FarmHash.
_K0, _K1, _K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F


def owners(keys: np.ndarray, shards: int) -> np.ndarray:
    """Returns the shard of each key. It is the twin of OwnerOf in key_partition.h."""
    x = keys.astype(np.uint64) + np.uint64(0x632BE59BD9B4E019)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    high = (x ^ (x >> np.uint64(31))) >> np.uint64(32)
    return (high * np.uint64(shards) >> np.uint64(32)).astype(np.int64)


def key_of(string: bytes) -> int:
    """Returns the key that a layer gives a string id, by `tf.strings.to_hash_bucket_fast`.

    That is FarmHash's Fingerprint64. Its Python packages have no wheels for the newest Python.
    """
    return (_short(string) if len(string) <= 64 else _long(string)) % (2**63 - 1)


def _word(data: bytes, start: int, size: int = 8) -> int:
    """A negative `start` counts from the end."""
    return int.from_bytes(data[start : start + size or None], "little")


def _rotated(value: int, bits: int) -> int:
    value &= _MASK
    return (value >> bits | value << 64 - bits) & _MASK


def _folded(value: int) -> int:
    value &= _MASK
    return value ^ value >> 47


def _joined(low: int, high: int, factor: int) -> int:
    return _folded((high ^ _folded((low ^ high) * factor)) * factor) * factor & _MASK


def _short(data: bytes) -> int:
    size = len(data)
    factor = _K2 + 2 * size
    if size == 0:
        return _K2
    if size < 4:
        ends = data[0] + (data[size // 2] << 8), size + (data[-1] << 2)
        return _folded(ends[0] * _K2 ^ ends[1] * _K0) * _K2 & _MASK
    if size < 8:
        return _joined(size + (_word(data, 0, 4) << 3), _word(data, -4, 4), factor)
    if size <= 16:
        first, last = _word(data, 0) + _K2, _word(data, -8)
        low = _rotated(last, 37) * factor + first
        return _joined(low, (_rotated(first, 25) + last) * factor, factor)
    first, second = _word(data, 0) * (_K1 if size <= 32 else _K2), _word(data, 8)
    last = _word(data, -8) * factor
    low = _rotated(first + second, 43) + _rotated(last, 30) + _word(data, -16) * _K2
    outer = _joined(low, first + _rotated(second + _K2, 18) + last, factor)
    if size <= 32:
        return outer
    third, fourth = _word(data, 16) * factor, _word(data, 24)
    near, far = (low + _word(data, -32)) * factor, (outer + _word(data, -24)) * factor
    low = _rotated(third + fourth, 43) + _rotated(near, 30) + far
    return _joined(low, third + _rotated(fourth + first, 18) + near, factor)


def _absorbed(words: list[int], low: int, high: int) -> tuple[int, int]:
    low += words[0]
    high = _rotated(high + low + words[3], 21) + _rotated(low + words[1] + words[2], 44) + low
    return low + sum(words[1:]) & _MASK, high & _MASK


def _long(data: bytes) -> int:
    x, y = 81 * _K2 + _word(data, 0), 81 * _K1 + 113
    z, v, w = _folded(y * _K2 + 113) * _K2, (0, 0), (0, 0)
    # The last block is the last 64 bytes, even if it overlaps the one before.
    for start in [*range(0, len(data) - 64, 64), -64]:
        words, factor, weight = [_word(data, start + 8 * i) for i in range(8)], _K1, 1
        if start < 0:
            factor, weight = _K1 + ((z & 0xFF) << 1), 9
            w = w[0] + (len(data) - 1) % 64, w[1]
            v = v[0] + w[0], v[1]
            w = w[0] + v[0], w[1]
        x = _rotated(x + y + v[0] + words[1], 37) * factor ^ w[1] * weight
        y = _rotated(y + v[1] + words[6], 42) * factor + v[0] * weight + words[5]
        z = _rotated(z + w[0], 33) * factor
        v, w = (
            _absorbed(words[:4], v[1] * factor, x + w[0]),
            _absorbed(words[4:], z + w[1], y + words[2]),
        )
        x, z = z, x
    low = _joined(v[0], w[0], factor) + _folded(y) * _K0 + z
    return _joined(low, _joined(v[1], w[1], factor) + x, factor)
