// Where a key belongs in a KeyIndex. It stands apart so that the kernels can vectorise the search.
#pragma once

#include <cstdint>

#include "cc/core/base/hash.h"

namespace mxrec {

inline constexpr uint32_t kSegmentBuckets = 2048;

// All zero bytes is an empty bucket.
struct alignas(64) KeyBucket {
  static constexpr int kSlots = 5;

  // The key's row plus one, or 0. A free slot may hold any key, but the first free slot is filled
  // first, so no stale copy of a key ever comes before the live one.
  [[gnu::always_inline]] uint32_t Match(int64_t key) const {
    uint32_t found = 0;
    for (int i = kSlots - 1; i >= 0; --i) {
      uint32_t row = rows_plus_one[i];
      asm("" : "+r"(row));  // loaded in any case, so that the choice is no branch
      found = __builtin_expect_with_probability(keys[i] == key, true, 0.5) ? row : found;
    }
    asm("" : "+r"(found));  // or the caller's test of it would bring a branch back
    return found;
  }

  int64_t keys[kSlots];
  uint32_t rows_plus_one[kSlots];  // 0 in a free slot
  uint32_t passed;                 // keys stored further on because this bucket was full
};

struct KeySpot {
  uint32_t entry;   // of a directory with 2^depth
  uint32_t bucket;  // in that entry's segment
};

[[gnu::always_inline]] constexpr KeySpot SpotOf(int64_t key, uint64_t salt, int depth) {
  const uint64_t hash = Mix64(key ^ salt), u = hash >> 32;
  // The hash's high half, bent so that keys lie twice as densely at one end as at the other.
  // Segments then fill and split one after another, not all in the same few steps.
  const uint64_t place = (2 * u + (u * u >> 32)) * 0x55555555 >> 32;
  return {static_cast<uint32_t>(place >> (32 - depth)),
          static_cast<uint32_t>(hash % kSegmentBuckets)};
}

}  // namespace mxrec
