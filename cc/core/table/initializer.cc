#include "cc/core/table/initializer.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "cc/core/base/error.h"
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

// The quantile function of a standard normal cut off at +-limit.
class Quantiles {
 public:
  static const Quantiles& Of(Initializer::Kind kind) {
    static const Quantiles normal(INFINITY), truncated(2);
    return kind == Initializer::Kind::kNormal ? normal : truncated;
  }

  float operator()(float uniform) const {
    return Initializer::Quantile(edges_.data(), uniform, [&]() -> float { return Exact(uniform); });
  }

  std::vector<float> Tabulated() const {
    std::vector<float> table(edges_.begin(), edges_.end());
    for (const int first : {0, (1 << 23) - Initializer::kTailPoints}) {
      for (int i = first; i < first + Initializer::kTailPoints; ++i) {
        table.push_back(Exact((2 * i + 1) * 0x1p-24));
      }
    }
    return table;
  }

 private:
  static constexpr int kCells = Initializer::kCells, kTailCells = Initializer::kTailCells;

  explicit Quantiles(double limit) : tail_(NormalCdf(-limit)) {
    for (int i = kTailCells; i <= kCells - kTailCells; ++i) edges_[i] = Exact(1.0 * i / kCells);
  }
  double Exact(double uniform) const { return NormalQuantile(tail_ + uniform * (1 - 2 * tail_)); }

  double tail_;
  std::array<float, kCells + 1> edges_{};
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
  const uint64_t stream = StreamOf(seed, key);
  if (kind == Kind::kUniform) return ActiveKernels().uniform(stream, dim, offset, scale, values);
  ActiveKernels().uniform(stream, dim, 0, 1, values);
  const Quantiles& quantile = Quantiles::Of(kind);
  const float from = offset, width = scale;
  for (int d = 0; d < dim; ++d) values[d] = from + width * quantile(values[d]);
}

std::vector<float> Initializer::Tabulated() const {
  if (kind == Kind::kConstant || kind == Kind::kUniform) return {};
  return Quantiles::Of(kind).Tabulated();
}

}  // namespace mxrec
