#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cc/core/bags/bags.h"
#include "cc/core/testing/random.h"

namespace mxrec::testing {

// The input of one bag reduction, owned.
struct Batch {
  // Each id in a bag of its own.
  static Batch Unpooled(std::vector<int64_t> ids);

  int64_t bags() const { return offsets.size() - 1; }
  int64_t size() const { return ids.size(); }
  bool IsPadding(int64_t position) const { return ids[position] == padding; }
  Bags View() const { return Bags::FromOffsets(offsets.data(), offsets.size(), size(), true); }
  // Borrows this object's arrays.
  Reduction<float> Reduce() const {
    return {View(), mode, weights.empty() ? nullptr : weights.data()};
  }
  // What pooling a matrix leaves for the gradient: each id as a row, or kLeftOut.
  std::vector<Row> Rows() const;
  std::string Describe() const;

  std::vector<int64_t> ids;
  std::vector<int64_t> offsets;  // the last one included
  Mode mode = Mode::kSum;
  std::vector<float> weights = {};  // one an id, or none
  std::optional<int64_t> padding = {};
};

// `count` keys in a row.
std::vector<int64_t> KeyRange(int64_t first, int64_t count);

// One batch for each valid mix of mode, weights and padding, with ids in [0, rows). Each has empty,
// short and long bags. Id 0 is frequent, and is the padding where there is any.
std::vector<Batch> EveryKindOfBatch(Random& random, int64_t bags, int64_t rows);

template <class Vector>
auto DataOrNull(Vector& values) {
  return values.empty() ? nullptr : values.data();
}

}  // namespace mxrec::testing
