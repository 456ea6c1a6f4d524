#include "cc/core/table/initializer.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "cc/core/base/error.h"
#include "cc/core/base/hash.h"
#include "cc/core/kernels/kernels.h"

namespace mxrec {
namespace {

double NormalCdf(double x) { return 0.5 * std::erfc(-x * M_SQRT1_2); }

// Newton's method on the logarithm of the lower tail, which is concave, so it cannot overshoot
// more than once.
double NormalQuantile(double p) {
  if (p > 0.5) return -NormalQuantile(1 - p);
  double x = -std::sqrt(-2 * std::log(2 * p));
  for (int i = 0; i < 5; ++i) {
    const double cdf = NormalCdf(x);
    x -= std::log(cdf / p) * cdf * std::sqrt(2 * M_PI) * std::exp(0.5 * x * x);
  }
  return x;
}

// The quantile function of a standard normal cut off at +-limit, interpolated from a table, which
// spares a logarithm and a sine for each value.
class Quantiles {
 public:
  explicit Quantiles(double limit) : tail_(NormalCdf(-limit)) {
    for (int i = kExactCells; i <= kCells - kExactCells; ++i) table_[i] = Exact(1.0 * i / kCells);
  }

  float operator()(float uniform) const {
    const float scaled = uniform * kCells;
    const int cell = scaled;
    if (cell < kExactCells || cell >= kCells - kExactCells) return Exact(uniform);
    return table_[cell] + (table_[cell + 1] - table_[cell]) * (scaled - cell);
  }

 private:
  static constexpr int kCells = 4096;
  static constexpr int kExactCells = 4;  // at each end, where a straight line fits badly

  double Exact(double uniform) const { return NormalQuantile(tail_ + uniform * (1 - 2 * tail_)); }

  double tail_;
  std::array<float, kCells + 1> table_{};
};

}  // namespace

Initializer::Kind Initializer::ParseKind(const std::string& name) {
  if (name == "constant") return Kind::kConstant;
  if (name == "uniform") return Kind::kUniform;
  if (name == "normal") return Kind::kNormal;
  if (name == "truncated_normal") return Kind::kTruncatedNormal;
  FailInvalid("There is no initializer named '", name, "'.");
}

void Initializer::Fill(uint64_t seed, int64_t key, int dim, float* values) const {
  if (kind == Kind::kConstant) {
    std::fill_n(values, dim, offset);
    return;
  }
  const uint64_t table_stream = Mix64(seed + 0x9e3779b97f4a7c15);
  const uint64_t stream = Mix64(Mix64(key) + table_stream);
  if (kind == Kind::kUniform) return ActiveKernels().uniform(stream, dim, offset, scale, values);
  ActiveKernels().uniform(stream, dim, 0, 1, values);
  static const Quantiles normal(INFINITY), truncated(2);
  const Quantiles& quantile = kind == Kind::kNormal ? normal : truncated;
  const float from = offset, width = scale;
  for (int d = 0; d < dim; ++d) values[d] = from + width * quantile(values[d]);
}

}  // namespace mxrec
