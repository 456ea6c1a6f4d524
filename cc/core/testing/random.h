#pragma once

#include <cstdint>
#include <vector>

#include "cc/core/base/hash.h"

namespace mxrec::testing {

// Unlike the standard distributions, it gives the same numbers with every library.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(Mix64(seed)) {}

  uint64_t Bits() { return Mix64(state_ += 0x9e3779b97f4a7c15); }
  int64_t Below(int64_t end) { return Bits() % end; }
  bool OneIn(int64_t n) { return Below(n) == 0; }

  // In [-1, 1), with enough digits that the order of a sum shows in its bits.
  template <class A = float>
  std::vector<A> Values(int64_t count) {
    std::vector<A> values(count);
    for (A& value : values) value = (Bits() >> 11) * 0x1p-52 - 1;
    return values;
  }

 private:
  uint64_t state_;
};

}  // namespace mxrec::testing
