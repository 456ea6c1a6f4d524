#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "cc/core/base/hash.h"

namespace mxrec {

// A key's first values, as a function of (seed, key) alone.
//
// A saved table holds its seed and not the values of keys that it has yet to see, so the results
// must never change.
struct Initializer {
  enum class Kind { kConstant, kUniform, kNormal, kTruncatedNormal };
  static Kind ParseKind(const std::string& name);

  // Writes offset + scale * x, where x is 0, uniform on (0, 1), standard normal, or standard
  // normal within two deviations.
  void Fill(uint64_t seed, int64_t key, int dim, float* values) const;

  // The same one value at a time, for a GPU. `quantiles` is a copy of Tabulated().
  MXREC_HOST_DEVICE static uint64_t StreamOf(uint64_t seed, int64_t key) {
    return Mix64(Mix64(key) + Mix64(seed + 0x9e3779b97f4a7c15));
  }
  MXREC_HOST_DEVICE float At(uint64_t stream, int column, const float* quantiles) const {
    if (kind == Kind::kConstant) return offset;
    const int32_t bits = OddBitsAt(stream, column);
    const float uniform = bits * 0x1p-24f;
    if (kind == Kind::kUniform) return offset + scale * uniform;
    const auto in_tail = [&] { return quantiles[kCells + 1 + bits / 2 % (2 * kTailPoints)]; };
    return offset + scale * Quantile(quantiles, uniform, in_tail);
  }
  // The quantile at each edge of a cell, and then at every point of the two tails. Empty unless the
  // kind is normal.
  std::vector<float> Tabulated() const;

  // A normal's quantile function is interpolated from a table, which spares a logarithm and a sine
  // for each value, except in a few cells at each end, where a straight line fits badly.
  static constexpr int kCells = 4096, kTailCells = 4;
  static constexpr int kTailPoints = (1 << 23) / kCells * kTailCells;
  template <class InTail>
  MXREC_HOST_DEVICE static float Quantile(const float* edges, float uniform,
                                          const InTail& in_tail) {
    const float scaled = uniform * kCells;
    const int cell = scaled;
    if (cell < kTailCells || cell >= kCells - kTailCells) return in_tail();
    return edges[cell] + (edges[cell + 1] - edges[cell]) * (scaled - cell);
  }

  Kind kind = Kind::kConstant;
  float offset = 0;
  float scale = 0;
};

}  // namespace mxrec
