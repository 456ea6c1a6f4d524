#include "cc/core/row_sums.h"

#include <algorithm>

#include "cc/core/distinct_keys.h"

namespace mxrec {

RowSums::RowSums(const std::vector<BagGradient<float>>& gradients, int dim, int64_t row_count) {
  int64_t ids = 0;
  for (const BagGradient<float>& gradient : gradients) ids += gradient.reduction.bags.ids();
  DistinctKeys distinct(ids);
  const Buffer<uint32_t> numbers = Uninitialized<uint32_t>(ids);
  uint32_t* next = numbers.get();
  for (const BagGradient<float>& gradient : gradients) {
    distinct.Add(gradient.rows, gradient.reduction.bags.ids(), next);
    next += gradient.reduction.bags.ids();
  }

  // The two marks get sums like any row, and nothing reads those.
  rows_.resize(distinct.size());
  size_t kept = 0;
  for (uint32_t n = 0; n < distinct.size(); ++n) {
    const Row row = distinct[n];
    if (row >= kLeftOut) continue;
    if (row >= row_count) FailStrayRow(row_count);
    rows_[kept++] = {row, n};
  }
  rows_.resize(kept);

  sums_ = ZeroedFloats(distinct.size() * dim);
  next = numbers.get();
  for (const BagGradient<float>& gradient : gradients) {
    ActiveKernels().scatter(gradient, next, dim, sums_.get());
    next += gradient.reduction.bags.ids();
  }
}

}  // namespace mxrec
