#pragma once

#include <vector>

#include "cc/core/bags/bag_gradient.h"
#include "cc/core/base/buffer.h"
#include "cc/core/base/workers.h"
#include "cc/core/kernels/kernels.h"

namespace mxrec {

// Brings together the gradient terms of equal rows, by a stable radix sort of row numbers.
//
// The constructor deals the terms into parts that share no row, and takes all the memory needed.
// Each part is then sorted on its own, by the thread that goes on to use it:
//
//   RowGroups<float> groups(gradients, dim, row_count, workers);
//   workers.For(groups.parts(), [&](int64_t part) { Use(groups.Sort(part)); });
template <class A>
class RowGroups {
 public:
  // Borrows the gradients' arrays. Throws unless each row is below `row_count`, or is kLeftOut or
  // kNoRow. Those two take no gradient, but kNoRow counts in its bag's divisor. The order of the
  // rows does not depend on the workers.
  RowGroups(const std::vector<BagGradient<A>>& gradients, int dim, int64_t row_count,
            const Workers& workers);

  int64_t parts() const { return int64_t{1} << part_bits_; }
  // Call once for each part. The result lives as long as this object.
  Runs<A> Sort(int64_t part);

 private:
  // A run of one gradient's bags, dealt by one task into its own stretch of `dealt_`.
  struct Chunk {
    const BagGradient<A>* gradient;
    int64_t first_bag, end_bag;
    int64_t first_item;    // of the whole gradient
    int64_t first_source;  // likewise
  };

  void Deal(int64_t chunk);
  uint32_t* Bounds(int64_t chunk) { return &bounds_[chunk * (parts() + 1)]; }

  const int dim_;
  const int64_t row_count_;
  int part_bits_ = 0;
  std::vector<Chunk> chunks_;
  std::vector<uint32_t> bounds_;  // where each part starts in `dealt_`, for each chunk
  std::vector<int64_t> part_starts_;
  Buffer<Source<A>> sources_;
  Buffer<Item> dealt_, front_, back_;
};

// The same for rows that are numbered from 0 without a gap, which one counting sort puts in order.
class NumberedGroups {
 public:
  // As in RowGroups. It also throws unless every row below `count` has a term.
  NumberedGroups(const std::vector<BagGradient<float>>& gradients, int dim, Row count);

  Runs<float> Of(Row begin, Row end) const {
    return {&runs_[begin], end - begin, items_.get(), sources_.get(), dim_};
  }

 private:
  const int dim_;
  Buffer<Source<float>> sources_;
  Buffer<Item> items_, runs_;
};

}  // namespace mxrec
