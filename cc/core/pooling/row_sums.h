#pragma once

#include <vector>

#include "cc/core/bags/bag_gradient.h"
#include "cc/core/base/buffer.h"
#include "cc/core/base/workers.h"
#include "cc/core/pooling/gradient_terms.h"

namespace mxrec {

// The summed gradient of each distinct row of a step. It has the same bits as RowGroups gives.
//
// Most rows have a single term, which is read where it lies. Only the others get a sum. Both kinds
// go through the upstream gradient in order, and nothing is sorted.
//
// The constructor deals the ids into parts that share no row, and takes all the memory needed. Each
// part is then summed by the thread that goes on to use it:
//
//   RowSums sums(gradients, dim, row_count, workers);
//   workers.For(sums.parts(), [&](int64_t part) { sums.Sum(part, use); });
class RowSums {
 public:
  // Borrows the gradients' arrays, and throws, as RowGroups does.
  RowSums(const std::vector<BagGradient<float>>& gradients, int dim, int64_t row_count,
          const Workers& workers);

  int64_t parts() const { return parts_.size(); }
  // Gives `use` some lists of rows, each with its whole gradient. Every row of the part is in one.
  void Sum(int64_t part, const FunctionRef<void(const Terms&)>& use);

 private:
  // A row with more than kLongSum terms has a sum for each block of them. See long_sums.h.
  struct LongSum {
    uint32_t sum, first_block, blocks;
  };

  struct Part {
    // For each id, its position among those of all gradients, and its target. The first `singles`
    // target a row that has no other term, and the rest a sum. Positions rise within each kind.
    Buffer<uint32_t> positions, targets;
    int64_t singles = 0, ids = 0;
    std::vector<Row> summed_rows;
    std::vector<LongSum> long_sums;
    AlignedFloats sums;
    int64_t sum_count = 0;  // with the blocks
  };

  void Group(RowsAndPositions ids, Part& part) const;
  static void SplitLongSums(const uint32_t* terms_of_sum, Part& part);
  void AddBlocks(const LongSum& long_sum, float* sums) const;
  // Calls `use` for each gradient's share of the part's ids in [begin, end).
  template <class Use>
  void ForEachGradient(const Part& part, int64_t begin, int64_t end, const Use& use) const;

  const int dim_;
  bool has_winners_ = false;
  std::vector<GradientTerms> gradients_;
  std::vector<int64_t> starts_{0};  // the position of each gradient's first id, and then the end
  std::vector<Part> parts_;
};

}  // namespace mxrec
