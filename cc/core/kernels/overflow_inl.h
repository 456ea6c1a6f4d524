// Undoes the update of a row that overflowed. See kernels_inl.h for how it is included.
//
// Overflow depends on the rule, its settings and the row as much as on the gradient. So the result
// itself is checked, unless SafeRange (optimizers.h) rules an overflow out.
#pragma once

#include "cc/core/kernels/kernels.h"
#include "cc/core/kernels/vector_inl.h"

namespace mxrec {
namespace {

template <int kLanes>
[[gnu::always_inline]] inline float SumOfLanes(Vector<float, kLanes> v) {
  if constexpr (kLanes == 2) {
    return v[0] + v[1];
  } else {
    using Halves = Vector<float, kLanes / 2>;
    const auto* const bytes = reinterpret_cast<const char*>(&v);
    return SumOfLanes<kLanes / 2>(LoadAs<Halves>(bytes) + LoadAs<Halves>(bytes + sizeof(Halves)));
  }
}

// Not finite if any of the values is not, and seldom otherwise. Some may be added twice.
template <int kLanes>
[[gnu::always_inline]] inline float Probe(const float* values, int count) {
  if constexpr (kLanes == 1) {
    return values[0];
  } else {
    if (count < kLanes) return Probe<kLanes / 2>(values, count);
    Vector<float, kLanes> sum = Load<kLanes>(values + count - kLanes);
#pragma GCC unroll 8
    for (int i = 0; i < count - kLanes; i += kLanes) sum += Load<kLanes>(values + i);
    return SumOfLanes<kLanes>(sum);
  }
}

struct RowPart {
  float* floats;
  int count;
};

// `before` has the old floats of each part in turn. What was not finite before may stay so. Returns
// whether it put them back.
[[gnu::cold, gnu::noinline]] bool UndoIfOverflowed(const float* before, const RowPart (&parts)[3]) {
  bool overflowed = false;
  const float* old = before;
  for (const auto [floats, count] : parts) {
    for (int i = 0; i < count; ++i, ++old) {
      overflowed |= __builtin_isfinite(*old) && !__builtin_isfinite(floats[i]);
    }
  }
  for (const auto [floats, count] : parts) {
    for (int i = 0; overflowed && i < count; ++i) floats[i] = *before++;
  }
  return overflowed;
}

}  // namespace
}  // namespace mxrec
