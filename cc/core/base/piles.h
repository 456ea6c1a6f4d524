#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "cc/core/base/buffer.h"
#include "cc/core/base/workers.h"

namespace mxrec {

// Deals the positions of a list into piles, so that threads can each take some and never meet.
class Piles {
 public:
  static constexpr int kMost = 256;
  // Enough for the threads to finish together, but none of a size that is not worth a task.
  static int CountFor(int64_t size, const Workers& workers) {
    return std::clamp<int64_t>(std::min(workers.tasks(), size / 1024), 1, kMost);
  }

  // pile_of(i) is called once for each position, from many threads.
  template <class PileOf>
  Piles(int64_t size, int count, const PileOf& pile_of, const Workers& workers)
      : positions_(Uninitialized<uint32_t>(size)), starts_(count + 1) {
    const int64_t grain = std::max<int64_t>(2048, size / workers.tasks() + 1);
    const int64_t chunks = (size + grain - 1) / grain;
    const Buffer<uint8_t> piles = Uninitialized<uint8_t>(size);
    std::vector<uint32_t> table(chunks * count);
    workers.ForRanges(size, grain, [&](int64_t begin, int64_t end) {
      uint32_t sizes[kMost] = {};
      for (int64_t i = begin; i < end; ++i) piles[i] = pile_of(i);
      for (int64_t i = begin; i < end; ++i) ++sizes[piles[i]];
      std::copy_n(sizes, count, &table[begin / grain * count]);
    });
    for (int pile = 0; pile < count; ++pile) {
      uint32_t& next = starts_[pile + 1] = starts_[pile];
      for (int64_t chunk = 0; chunk < chunks; ++chunk) {
        next += std::exchange(table[chunk * count + pile], next);
      }
    }
    workers.ForRanges(size, grain, [&](int64_t begin, int64_t end) {
      uint32_t next[kMost];
      std::copy_n(&table[begin / grain * count], count, next);
      for (int64_t i = begin; i < end; ++i) positions_[next[piles[i]]++] = i;
    });
  }

  // A pile's positions, which rise. The caller may overwrite them.
  uint32_t* positions(int pile) const { return positions_.get() + starts_[pile]; }
  int64_t size(int pile) const { return starts_[pile + 1] - starts_[pile]; }

 private:
  Buffer<uint32_t> positions_;
  std::vector<uint32_t> starts_;
};

}  // namespace mxrec
