// Many steps of a penalty at once, for an absent row. See kernels_inl.h for how it is included.
#pragma once

#include "cc/core/kernels/kernels.h"

namespace mxrec {
namespace {

// Wraps a rule whose Repeat has been called. The state advances by all the steps, and each value
// goes that many times as far as the last step would take it: only towards zero, and never past.
template <class Rule>
struct Repeated : Rule {
  [[gnu::always_inline]] void Update(RowUpdate r) const {
    // Applied to zeros, a rule gives its move with all its digits.
    alignas(kCacheLine) float moves[kMaxTableDim];
    __builtin_memset(moves, 0, r.dim * sizeof(float));
    const RowUpdate on_zeros{r.dim, r.gradient, moves, r.state, r.scalars};
    if constexpr (Rule::kSetsValues) {
      Rule::Move(on_zeros);
    } else {
      Rule::Update(on_zeros);
    }
#pragma omp simd
    for (int i = 0; i < r.dim; ++i) {
      const float w = r.values[i], share = -steps * moves[i] / (w == 0 ? 1 : w);
      const float x = share > 0 ? share : 0;
      // An L2 penalty weakens as the value shrinks, which leaves about exp(-x) of it.
      r.values[i] = is_steady ? (x < 1 ? w * (1 - x) : 0) : w / (1 + x + 0.5f * x * x);
    }
    if constexpr (Rule::kSetsValues) Rule::Settle(r);
  }

  float steps;
  bool is_steady;  // whether the penalty pulls however small a value is, as L1 does
};

}  // namespace
}  // namespace mxrec
