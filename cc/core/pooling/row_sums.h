#pragma once

#include <optional>
#include <vector>

#include "cc/core/bags/bag_gradient.h"
#include "cc/core/base/buffer.h"
#include "cc/core/kernels/kernels.h"

namespace mxrec {

// The summed gradient of each distinct row, for a step whose sums fit in a core's cache.
//
// It gives the same bits as RowGroups, without a sort. It also reads the upstream gradient in
// order, which matters most when that is a few columns of a wide, joined one.
class RowSums {
 public:
  static bool Suits(int64_t ids, int dim) { return ids * (dim + 8) <= 1 << 19; }

  // Nothing for too many ids, or if a row has a long sum (see long_sums.h): those are for
  // RowGroups. Throws as it does.
  static std::optional<RowSums> IfSuited(const std::vector<BagGradient<float>>& gradients, int dim,
                                         int64_t row_count);

  // Each row, with the number of its sum.
  const std::vector<Item>& rows() const { return rows_; }
  const float* sums() const { return sums_.get(); }
  // Whether every sum is at most `limit` in magnitude. It may say no where they are.
  bool AreWithin(float limit) const { return ActiveKernels().all_within(sums(), floats_, limit); }

 private:
  RowSums() = default;

  std::vector<Item> rows_;
  AlignedFloats sums_;
  int64_t floats_ = 0;
};

}  // namespace mxrec
