#include "cc/core/pooling/gradient_terms.h"

#include <algorithm>

namespace mxrec {

GradientTerms::GradientTerms(const BagGradient<float>& gradient, int dim, const Workers& workers)
    : all_{nullptr, 0, dim, gradient.upstream, gradient.stride != 0 ? gradient.stride : dim} {
  const Reduction<float>& reduction = gradient.reduction;
  const Bags& bags = reduction.bags;
  const bool weighted = reduction.weights != nullptr;
  const bool divides = reduction.mode == Mode::kMean || reduction.mode == Mode::kSqrtn;
  if (bags.width() > 0) {
    while (int64_t{1} << (all_.shift - 31) < bags.width()) ++all_.shift;
    all_.reciprocal = (uint64_t{1} << all_.shift) / bags.width() + 1;
  } else {
    bags_ = Uninitialized<uint32_t>(bags.ids());
  }
  if (weighted || (divides && !bags.one_id_each())) {
    coefficients_ = Uninitialized<float>(weighted ? bags.ids() : bags.count());
  }
  all_.bags = bags_.get();
  all_.scale = gradient.scale;
  all_.coefficients = coefficients_.get();
  all_.has_coefficient_per_id = weighted;
  all_.winners = gradient.winners;

  const int64_t grain = 8 * RowsPerTask(0);
  workers.For(bags_ || coefficients_ ? bags.Parts(grain) : 0, [&](int64_t part) {
    const auto [first, end] = bags.Part(part, grain);
    for (int64_t bag = first; bag < end; ++bag) {
      const int64_t start = bags.Start(bag), stop = bags.Start(bag + 1);
      if (bags_) std::fill(bags_.get() + start, bags_.get() + stop, bag);
      if (!coefficients_) continue;
      const float divisor = gradient.Divisor(bag);
      if (!weighted) coefficients_[bag] = gradient.scale * gradient.Share(start, divisor);
      for (int64_t i = start; weighted && i < stop; ++i) {
        coefficients_[i] = gradient.scale * gradient.Share(i, divisor);
      }
    }
  });
}

}  // namespace mxrec
