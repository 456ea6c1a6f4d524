#pragma once

#include <cstdint>
#include <vector>

#include "cc/core/bags/bags.h"
#include "cc/core/base/hash.h"
#include "cc/core/base/slab_array.h"

namespace mxrec {

// With a period of 2^n steps, a key's turn is the low n bits of this. Trained values depend on it,
// so it must never change.
constexpr uint64_t TurnBits(int64_t key) { return Mix64(key + 0x3c6ef372fe94f82bu); }

// Finds the rows whose keys have one turn, in a time that follows their number.
//
// Rows lie in bins by the low bits of TurnBits. As they grow, one bin at a time splits in two
// (linear hashing), so no call moves more than a few hundred. If a method throws, the object is of
// no further use.
class RowsByTurn {
 public:
  // `keys` has the key of each row, and must outlive this object.
  RowsByTurn(const SlabArray& keys, int64_t expected_rows);

  int64_t bytes() const { return bins_.size() * sizeof(bins_[0]) + 6 * size_; }

  void Add(const Row* rows, int64_t count);
  // The row must still have its key. Never throws.
  void Remove(Row row);
  // `period` is a power of two, and `turn` is below it.
  std::vector<Row> InTurn(int64_t period, int64_t turn) const;

 private:
  uint64_t BitsOf(Row row) const { return TurnBits(*keys_.At<int64_t>(row)); }
  size_t BinOf(uint64_t bits) const;
  void Split();

  const SlabArray& keys_;
  std::vector<std::vector<Row>> bins_;
  size_t round_ = 1;  // the largest power of two that is at most the number of bins
  int64_t size_ = 0;
};

}  // namespace mxrec
