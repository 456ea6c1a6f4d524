#pragma once

#include <vector>

#include "cc/core/cuda/scratch.h"

namespace mxrec::gpu {

// The gradients of some lookups, grouped by row. It lasts as long as their arrays and the scratch.
struct SortedTerms {
  RunSums sums;             // the rows rise
  bool full_packs = false;  // whether a sum can be had kFullPack values at a time
};

// Of the gradients' arrays, only the bags' offsets are in host memory. It waits to learn how many
// rows there are, and throws if one is not below `row_count`.
SortedTerms SortTerms(Scratch& scratch, const std::vector<BagGradient<float>>& gradients, int dim,
                      Row row_count);

}  // namespace mxrec::gpu
