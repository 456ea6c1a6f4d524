// The kernels of the per-id weights' gradient. kernels.h says what a kernel is.
#pragma once

#include "cc/core/bags/bag_rules.h"
#include "cc/core/cuda/pack.h"
#include "cc/core/cuda/team.h"

namespace mxrec::gpu {

// Multiplies each id's values by its bag's upstream gradient, which under Mode::kSum is the result.
template <int kLanes>
struct FindDots {
  Bags bags;
  const Row* rows;
  const float* upstream;
  const float* gathered;
  int dim;
  float* dots;

  int64_t count() const { return bags.ids(); }
  int team_size() const { return Team::SizeFor(dim / kLanes / kInFlight); }

  MXREC_HOST_DEVICE void operator()(int64_t i, Team team) const {
    const int64_t bag = bags.BagOf(i);
    float sum = 0;
    MXREC_UNROLL_BY(4) for (int64_t d = team.lane * kLanes; d < dim; d += team.size * kLanes) {
      const auto g = Floats<kLanes>::From(upstream + bag * dim + d);
      const auto x = Floats<kLanes>::From(gathered + i * dim + d);
      MXREC_UNROLL for (int l = 0; l < kLanes; ++l) sum += g[l] * x[l];
    }
    sum = team.Sum(sum);
    if (team.lane == 0) dots[i] = rows[i] != kLeftOut ? sum : 0;
  }
};

// For the modes whose divisor depends on the weights.
struct FinishWeightsGradient {
  Reduction<float> reduction;
  const Row* rows;
  const float* dots;
  float* out;

  int64_t count() const { return reduction.bags.count(); }
  MXREC_HOST_DEVICE void operator()(int64_t bag) const {
    WeightsGradientOfBag(reduction, rows, bag, [this](int64_t i) { return dots[i]; }, out);
  }
};

}  // namespace mxrec::gpu
