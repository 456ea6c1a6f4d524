#include "cc/core/pooling/pool_gradient.h"

#include <atomic>
#include <cmath>
#include <vector>

#include "cc/core/kernels/kernels.h"

namespace mxrec {
namespace {

template <class A>
A Dot(const A* x, const A* y, int dim) {
  A sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int d = 0; d < dim; ++d) sum += x[d] * y[d];
  return sum;
}

}  // namespace

bool IsFinite(const BagGradient<float>& gradient, int dim) {
  const Kernels& kernels = ActiveKernels();
  const Bags& bags = gradient.reduction.bags;
  const float* const weights = gradient.reduction.weights;
  if (std::isfinite(gradient.most_upstream) &&
      (weights == nullptr || kernels.all_finite(weights, bags.ids())))
    return true;
  // A NaN at a padded position reaches no row.
  for (int64_t bag = 0; bag < bags.count(); ++bag) {
    const bool finite_bag = kernels.all_finite(gradient.Upstream(bag, dim), dim);
    for (int64_t i = bags.Start(bag); i < bags.Start(bag + 1); ++i) {
      if (gradient.rows[i] == kLeftOut) continue;
      if (!finite_bag || (weights != nullptr && !std::isfinite(weights[i]))) return false;
    }
  }
  return true;
}

bool TermsAreWithin(const BagGradient<float>& gradient, int dim, float limit,
                    const Workers& workers) {
  const Bags& bags = gradient.reduction.bags;
  const Kernels& kernels = ActiveKernels();
  // No share is above 1 without weights. With them, the limit is split between the two factors.
  const bool weighted = gradient.reduction.weights != nullptr;
  const float most_share = weighted ? std::sqrt(limit) : 1;
  const float factor = std::abs(gradient.scale) * most_share;
  if (!(factor <= limit)) return false;
  const float most = std::min(limit / factor, std::numeric_limits<float>::max());
  const bool bounded = gradient.most_upstream <= most;
  if (bounded && !weighted) return true;

  std::atomic<bool> within{true};
  workers.ForRanges(
      bags.count(), workers.Grain(bags.count(), RowsPerTask(dim)), [&](int64_t begin, int64_t end) {
        bool all = true;
        const int64_t together = gradient.stride == 0 || gradient.stride == dim ? end - begin : 1;
        for (int64_t bag = begin; !bounded && bag < end; bag += together) {
          all &= kernels.all_within(gradient.Upstream(bag, dim), together * dim, most);
        }
        for (int64_t bag = begin; weighted && bag < end; ++bag) {
          const int64_t first = bags.Start(bag);
          const float divisor = std::abs(gradient.Divisor(bag));
          const float most_weight =
              std::min(std::numeric_limits<float>::max(), most_share * divisor);
          all &= divisor == 0 || kernels.all_within(gradient.reduction.weights + first,
                                                    bags.Start(bag + 1) - first, most_weight);
        }
        if (!all) within = false;
      });
  return within;
}

template <class A>
void WeightsGradient(const BagGradient<A>& gradient, const A* gathered, int dim, A* out,
                     const Workers& workers) {
  const Bags& bags = gradient.reduction.bags;
  const int64_t grain = RowsPerTask(dim);
  workers.For(bags.Parts(grain), [&](int64_t part) {
    const auto [first, end] = bags.Part(part, grain);
    for (int64_t bag = first; bag < end; ++bag) {
      const auto dot = [&](int64_t i) {
        return Dot(gradient.Upstream(bag, dim), gathered + i * dim, dim);
      };
      WeightsGradientOfBag(gradient.reduction, gradient.rows, bag, dot, out);
    }
  });
}

template void WeightsGradient(const BagGradient<float>&, const float*, int, float*, const Workers&);
template void WeightsGradient(const BagGradient<double>&, const double*, int, double*,
                              const Workers&);

}  // namespace mxrec
