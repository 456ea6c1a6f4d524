// What the backward pass of a bag reduction starts from, for matrices and tables alike.
#pragma once

#include <cstdint>

#include "cc/core/bags/bag_rules.h"
#include "cc/core/base/error.h"

namespace mxrec {

// The gradient of one Pool call, unexpanded. It borrows every array.
template <class A>
struct BagGradient {
  Reduction<A> reduction;
  const Row* rows = nullptr;         // [ids]
  const int32_t* winners = nullptr;  // [bags, dim] under Mode::kMax, else null
  const A* upstream = nullptr;       // [bags, dim]
  A scale = 1;                       // multiplies the whole gradient
  int64_t stride = 0;                // from one row of `upstream` to the next, if not dim
  A most_upstream = INFINITY;  // where it is finite, no value of `upstream` is larger in magnitude

  const A* Upstream(int64_t bag, int dim) const { return upstream + bag * (stride ? stride : dim); }
  A Divisor(int64_t bag) const { return reduction.Divisor(bag, rows + reduction.bags.Start(bag)); }
  // What the bag's upstream gradient is multiplied by, before `scale`, for the id at `position`.
  A Share(int64_t position, A divisor) const { return ShareOf(reduction, position, divisor); }
};

// Some row of a gradient is neither a mark nor one of the `rows` that there are.
[[noreturn]] inline void FailStrayRow(int64_t rows) {
  FailInvalid("The gradient names a row past the last, ", rows - 1, ".");
}

}  // namespace mxrec
