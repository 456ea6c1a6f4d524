// The arithmetic of bags that the CPU and the GPU share, beside that of bags.h.
#pragma once

#include "cc/core/bags/bags.h"

namespace mxrec {

MXREC_HOST_DEVICE inline bool IsOutside(int64_t index, int64_t rows) {
  return static_cast<uint64_t>(index) >= static_cast<uint64_t>(rows);
}

// Whether x takes a maximum over from `best`. A NaN beats any number, and nothing beats a NaN.
MXREC_HOST_DEVICE inline bool Beats(float x, float best) { return best == best && !(x <= best); }

// The row of the id at position `winner`, or -1 where that is no position.
MXREC_HOST_DEVICE inline int64_t WinningRow(const Row* rows, int64_t ids, int32_t winner) {
  return IsOutside(winner, ids) ? -1 : int64_t{rows[winner]};
}

// What a bag's upstream gradient is multiplied by for the id at `position`.
template <class A>
MXREC_HOST_DEVICE A ShareOf(const Reduction<A>& reduction, int64_t position, A divisor) {
  const A weight = reduction.weights != nullptr ? reduction.weights[position] : 1;
  return divisor == 0 ? 0 : weight / divisor;
}

// Writes the gradient of each weight of one bag. `rows` and `out` cover the whole call, and dot(i)
// is g . x[i]: the bag's upstream gradient times the values of the id at position i.
//
// With S = sum of w[i] * x[i] and divisor D, the output is S / D, and the gradient of w[i] is
// (g . x[i] - (g . S / D) * dD/dw[i]) / D.
template <class A, class Dot>
MXREC_HOST_DEVICE void WeightsGradientOfBag(const Reduction<A>& reduction, const Row* rows,
                                            int64_t bag, const Dot& dot, A* out) {
  const int64_t begin = reduction.bags.Start(bag), end = reduction.bags.Start(bag + 1);
  const double divisor = reduction.Divisor(bag, rows + begin);
  double along_output = 0;
  for (int64_t i = begin; i < end; ++i) {
    out[i] = 0;
    if (divisor == 0 || rows[i] == kLeftOut) continue;
    out[i] = dot(i);
    along_output += out[i] * (reduction.weights[i] / divisor);
  }
  if (reduction.mode == Mode::kSum || divisor == 0) return;
  for (int64_t i = begin; i < end; ++i) {
    if (rows[i] == kLeftOut) continue;
    const double slope = reduction.mode == Mode::kMean ? 1 : reduction.weights[i] / divisor;
    out[i] = (out[i] - along_output * slope) / divisor;
  }
}

}  // namespace mxrec
