#include "cc/core/bag_gradient.h"

#include <cmath>
#include <vector>

#include "cc/core/kernels.h"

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

bool IsFinite(const BagGradient<float>& gradient, int dim, bool finite_upstream) {
  const auto all_finite = ActiveKernels().all_finite;
  const Bags& bags = gradient.reduction.bags;
  const float* const weights = gradient.reduction.weights;
  if (finite_upstream && (weights == nullptr || all_finite(weights, bags.ids()))) return true;
  // A NaN at a padded position reaches no row.
  for (int64_t bag = 0; bag < bags.count(); ++bag) {
    const bool finite_bag = all_finite(gradient.Upstream(bag, dim), dim);
    for (int64_t i = bags.Start(bag); i < bags.Start(bag + 1); ++i) {
      if (gradient.rows[i] == kLeftOut) continue;
      if (!finite_bag || (weights != nullptr && !std::isfinite(weights[i]))) return false;
    }
  }
  return true;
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
