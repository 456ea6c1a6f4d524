#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "cc/core/bags/bags.h"

namespace mxrec {

// A set of row numbers, at a bit each.
class RowSet {
 public:
  int64_t bytes() const { return 8 * words_.size(); }

  // Makes room for the rows below `end`. Throws std::bad_alloc.
  void Reserve(int64_t end) { words_.resize(std::max<size_t>(words_.size(), (end + 63) / 64)); }
  // There must be room for the row.
  void Add(Row row) { words_[row / 64] |= Bit(row); }
  void AddAll(const RowSet& other) {
    Reserve(64 * other.words_.size());
    for (size_t i = 0; i < other.words_.size(); ++i) words_[i] |= other.words_[i];
  }

  // These two take any number, kNoRow and kLeftOut too.
  bool Has(Row row) const { return row / 64 < words_.size() && (words_[row / 64] & Bit(row)); }
  // Returns whether the row was there.
  bool Remove(Row row) {
    if (!Has(row)) return false;
    words_[row / 64] ^= Bit(row);
    return true;
  }

  // A row has taken a lower number.
  void Move(Row from, Row to) {
    Remove(to);
    if (Remove(from)) Add(to);
  }

  // The first row from this one on, or kNoRow.
  Row Next(int64_t from) const {
    for (size_t word = from / 64; word < words_.size(); from = ++word * 64) {
      if (const uint64_t bits = words_[word] >> from % 64) return from + __builtin_ctzll(bits);
    }
    return kNoRow;
  }

 private:
  static uint64_t Bit(Row row) { return uint64_t{1} << row % 64; }

  std::vector<uint64_t> words_;
};

}  // namespace mxrec
