#include "cc/core/pooling/row_sums.h"

#include <algorithm>

#include "cc/core/base/distinct_keys.h"

namespace mxrec {
namespace {

bool HasLongSum(const DistinctKeys& rows, const uint32_t* numbers, int64_t ids) {
  if (ids - rows.size() < kLongSum) return false;
  std::vector<int32_t> terms(rows.size());
  for (int64_t i = 0; i < ids; ++i) ++terms[numbers[i]];
  for (int64_t n = 0; n < rows.size(); ++n) {
    if (terms[n] > kLongSum && rows[n] < kLeftOut) return true;
  }
  return false;
}

}  // namespace

std::optional<RowSums> RowSums::IfSuited(const std::vector<BagGradient<float>>& gradients, int dim,
                                         int64_t row_count) {
  int64_t ids = 0;
  for (const BagGradient<float>& gradient : gradients) ids += gradient.reduction.bags.ids();
  if (!Suits(ids, dim)) return std::nullopt;
  DistinctKeys distinct(ids);
  const Buffer<uint32_t> numbers = Uninitialized<uint32_t>(ids);
  uint32_t* next = numbers.get();
  for (const BagGradient<float>& gradient : gradients) {
    distinct.Add(gradient.rows, gradient.reduction.bags.ids(), next);
    next += gradient.reduction.bags.ids();
  }
  if (HasLongSum(distinct, numbers.get(), ids)) return std::nullopt;

  RowSums summed;
  // The two marks get sums like any row, and nothing reads those.
  summed.rows_.resize(distinct.size());
  size_t kept = 0;
  for (uint32_t n = 0; n < distinct.size(); ++n) {
    const Row row = distinct[n];
    if (row >= kLeftOut) continue;
    if (row >= row_count) FailStrayRow(row_count);
    summed.rows_[kept++] = {row, n};
  }
  summed.rows_.resize(kept);

  summed.floats_ = distinct.size() * dim;
  summed.sums_ = ZeroedFloats(summed.floats_);
  next = numbers.get();
  for (const BagGradient<float>& gradient : gradients) {
    ActiveKernels().scatter(gradient, next, dim, summed.sums_.get());
    next += gradient.reduction.bags.ids();
  }
  return summed;
}

}  // namespace mxrec
