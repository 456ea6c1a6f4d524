// Where a key belongs in a KeyIndex. It stands apart so that the kernels can vectorise it.
#pragma once

#include <cstdint>

#include "cc/core/base/hash.h"

namespace mxrec {

inline constexpr uint32_t kSegmentBuckets = 2048;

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
