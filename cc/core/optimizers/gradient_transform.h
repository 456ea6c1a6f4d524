#pragma once

#include "cc/core/optimizers/optimizers.h"

namespace mxrec {

// What happens to a row's summed gradient before the rule sees it, in Keras's order: the
// regularizer's gradient is added, and the result is clipped.
struct GradientTransform {
  static GradientTransform From(const Hyperparameters& h) {
    return {static_cast<float>(h.Or("l1", 0)), static_cast<float>(h.Or("l2", 0)),
            static_cast<float>(h.Or("clipvalue", 0))};
  }

  MXREC_HOT bool penalizes() const { return l1 != 0 || l2 != 0; }
  MXREC_HOT bool any() const { return penalizes() || clip_value != 0 || scale != 1; }

  // Returns the new gradient, which lies in `out` if it differs. `out` may be `gradient`.
  MXREC_HOT const float* Apply(const float* gradient, const float* values, int dim,
                               float* out) const {
    if (penalizes()) {
      const float slope = l1, twice = 2 * l2;
#pragma omp simd
      for (int i = 0; i < dim; ++i) {
        const float w = values[i];
        out[i] = gradient[i] + ((w == 0 ? 0 : __builtin_copysignf(slope, w)) + twice * w);
      }
      gradient = out;
    }
    if (const float most = clip_value; most != 0) {
#pragma omp simd
      for (int i = 0; i < dim; ++i) {
        const float g = gradient[i] < -most ? -most : gradient[i];
        out[i] = g > most ? most : g;
      }
      gradient = out;
    }
    if (const float factor = scale; factor != 1) {
#pragma omp simd
      for (int i = 0; i < dim; ++i) out[i] = gradient[i] * factor;
      gradient = out;
    }
    return gradient;
  }

  // The penalty is l1 * |w| + l2 * w^2.
  float l1 = 0, l2 = 0;
  float clip_value = 0;  // 0 is none
  float scale = 1;       // what clipping by a norm has come to in this step
};

}  // namespace mxrec
