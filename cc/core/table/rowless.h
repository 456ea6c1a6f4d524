#pragma once

#include <algorithm>
#include <cstring>

#include "cc/core/bags/bags.h"

namespace mxrec {

// Calls use(i) for each i in [begin, end) whose row is kNoRow, in order. `use` may change that row.
//
// New keys lie among known ones where no predictor can guess, so a branch for each id would cost
// more than finding its key did. This takes one for each 64.
template <class Use>
void ForEachRowless(const Row* rows, int64_t begin, int64_t end, const Use& use) {
  for (; begin < end; begin += 64) {
    const int size = std::min<int64_t>(64, end - begin);
    uint8_t flags[64] = {};
    for (int i = 0; i < size; ++i) flags[i] = rows[begin + i] == kNoRow;
    uint64_t bits = 0;
    for (int i = 0; i < 64; i += 8) {
      uint64_t eight;
      std::memcpy(&eight, flags + i, sizeof eight);
      bits |= eight * 0x0102040810204080 >> 56 << i;  // brings their lowest bits together
    }
    for (; bits != 0; bits &= bits - 1) use(begin + __builtin_ctzll(bits));
  }
}

}  // namespace mxrec
