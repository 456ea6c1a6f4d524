#pragma once

#include <cstdint>
#include <vector>

#include "cc/core/base/function_ref.h"
#include "cc/core/storage/ssd/row_cache.h"

namespace mxrec {

// Draws rows by their weights, from a tree in which each node is the sum of 16 below it.
//
// It is only a cache. The table notes the rows whose weights may have changed, and the next Refresh
// sums their ancestors anew. So it costs time in proportion to the changes, and no error builds up.
class KeySampler {
 public:
  // Neither throws. After too many notes, or Clear, the next Refresh goes over all rows.
  void Note(RowList list);
  void Clear() { levels_.clear(); }

  // `weight` is that of a row below `end`, and 0 for one that is not to be drawn.
  void Refresh(int64_t end, const FunctionRef<float(Row)>& weight);
  double total() const { return levels_.back()[0]; }
  float weight(Row row) const { return weights_[row]; }
  // The row at this share, from 0 to 1, of a total that must be positive.
  Row Find(double share) const;
  int64_t bytes() const;

 private:
  static constexpr int64_t kChildren = 16;

  std::vector<float> weights_;
  std::vector<std::vector<double>> levels_;  // from the weights' parents up to the root
  std::vector<Row> noted_;                   // never grows past its capacity
};

}  // namespace mxrec
