// The kernels of the per-id weights' gradient. kernels.h says what a kernel is.
#pragma once

#include "cc/core/bags/bag_rules.h"
#include "cc/core/cuda/pack.h"

namespace mxrec::gpu {

// The threads that share one dot product. Their full packs fill a 128-byte cache line.
inline constexpr int kDotParts = 8;

// Multiplies each id's values by its bag's upstream gradient.
template <int kLanes>
struct PartialDots {
  Bags bags;
  const float* upstream;
  const float* gathered;
  int dim;
  float* parts;  // [ids, kDotParts]

  int64_t threads() const { return bags.ids() * kDotParts; }
  MXREC_HOST_DEVICE void operator()(int64_t thread) const {
    const int64_t i = thread / kDotParts, bag = bags.BagOf(i);
    float sum = 0;
    for (int64_t d = thread % kDotParts * kLanes; d < dim; d += kDotParts * kLanes) {
      const auto g = Pack<float, kLanes>::From(upstream + bag * dim + d);
      const auto x = Pack<float, kLanes>::From(gathered + i * dim + d);
      MXREC_UNROLL for (int l = 0; l < kLanes; ++l) sum += g[l] * x[l];
    }
    parts[thread] = sum;
  }
};

struct FinishWeightsGradient {
  Reduction<float> reduction;
  const Row* rows;
  const float* parts;
  float* out;

  int64_t threads() const { return reduction.bags.count(); }
  MXREC_HOST_DEVICE void operator()(int64_t bag) const {
    const auto dot = [this](int64_t i) {
      const auto pack = Pack<float, kDotParts>::From(parts + i * kDotParts);
      float sum = 0;
      MXREC_UNROLL for (int l = 0; l < kDotParts; ++l) sum += pack[l];
      return sum;
    };
    WeightsGradientOfBag(reduction, rows, bag, dot, out);
  }
};

}  // namespace mxrec::gpu
