#include "cc/core/testing/bag_twins.h"

#include <cmath>

namespace mxrec::testing {
namespace {

double Decode(uint16_t bits, int fraction_bits) {
  const int top = (1 << (15 - fraction_bits)) - 1, bias = top / 2;
  const int exponent = bits >> fraction_bits & top;
  const double fraction = std::ldexp(bits & ((1 << fraction_bits) - 1), -fraction_bits);
  double size = std::ldexp(1 + fraction, exponent - bias);
  if (exponent == 0) size = std::ldexp(fraction, 1 - bias);
  if (exponent == top) size = fraction == 0 ? INFINITY : NAN;
  return bits >> 15 ? -size : size;
}

Numbers WeightsOf(const Batch& batch) {
  return batch.weights.empty() ? Numbers(batch.size(), 1.0) : Numbers(batch.weights);
}

double Divisor(const Batch& batch, const Numbers& weights, int64_t bag) {
  double sum = 0, squares = 0;
  for (int64_t i = batch.offsets[bag]; i < batch.offsets[bag + 1]; ++i) {
    if (batch.IsPadding(i)) continue;
    sum += weights[i];
    squares += weights[i] * weights[i];
  }
  return batch.mode == Mode::kMean ? sum : batch.mode == Mode::kSqrtn ? std::sqrt(squares) : 1;
}

// One bag's output in every mode but max.
Numbers Combine(const Batch& batch, const Numbers& weights, const Numbers& gathered, int dim,
                int64_t bag) {
  Numbers out(dim);
  const double divisor = Divisor(batch, weights, bag);
  for (int64_t i = batch.offsets[bag]; i < batch.offsets[bag + 1]; ++i) {
    if (batch.IsPadding(i) || divisor == 0) continue;
    for (int d = 0; d < dim; ++d) out[d] += weights[i] / divisor * gathered[i * dim + d];
  }
  return out;
}

int32_t Winner(const Batch& batch, const Numbers& gathered, int dim, int64_t bag, int column) {
  int32_t winner = -1;
  for (int64_t i = batch.offsets[bag]; i < batch.offsets[bag + 1]; ++i) {
    if (batch.IsPadding(i)) continue;
    const double x = gathered[i * dim + column];
    if (std::isnan(x)) return i;
    if (winner < 0 || x > gathered[winner * dim + column]) winner = i;
  }
  return winner;
}

}  // namespace

double ValueOf(Half x) { return Decode(x.bits, 10); }
double ValueOf(BFloat16 x) { return Decode(x.bits, 7); }

Pooled PoolTwin(const Batch& batch, const Numbers& gathered, int dim) {
  const Numbers weights = WeightsOf(batch);
  Pooled pooled;
  for (int64_t bag = 0; bag < batch.bags(); ++bag) {
    if (batch.mode != Mode::kMax) {
      for (const double x : Combine(batch, weights, gathered, dim, bag)) pooled.out.push_back(x);
      continue;
    }
    for (int d = 0; d < dim; ++d) {
      const int32_t winner = pooled.winners.emplace_back(Winner(batch, gathered, dim, bag, d));
      pooled.out.push_back(winner < 0 ? 0 : gathered[winner * dim + d]);
    }
  }
  return pooled;
}

void AddGradientTwin(const Batch& batch, const std::vector<int32_t>& winners,
                     const Numbers& upstream, int dim, double scale,
                     std::map<int64_t, Numbers>& sums) {
  const Numbers weights = WeightsOf(batch);
  for (int64_t bag = 0; bag < batch.bags(); ++bag) {
    const double divisor = Divisor(batch, weights, bag);
    for (int64_t i = batch.offsets[bag]; i < batch.offsets[bag + 1]; ++i) {
      if (batch.IsPadding(i)) continue;
      Numbers& sum = sums[batch.ids[i]];
      sum.resize(dim);
      for (int d = 0; d < dim && divisor != 0; ++d) {
        if (batch.mode == Mode::kMax && winners[bag * dim + d] != i) continue;
        sum[d] += scale * weights[i] / divisor * upstream[bag * dim + d];
      }
    }
  }
}

Numbers Flatten(const std::map<int64_t, Numbers>& sums) {
  Numbers flat;
  for (const auto& [row, sum] : sums) {
    flat.push_back(row);
    flat.insert(flat.end(), sum.begin(), sum.end());
  }
  return flat;
}

Numbers WeightsGradientTwin(const Batch& batch, const Numbers& gathered, const Numbers& upstream,
                            int dim) {
  constexpr double kStep = 0x1p-20;
  Numbers weights = WeightsOf(batch), gradient(batch.size());
  for (int64_t bag = 0; bag < batch.bags(); ++bag) {
    if (Divisor(batch, weights, bag) == 0) continue;
    for (int64_t i = batch.offsets[bag]; i < batch.offsets[bag + 1]; ++i) {
      for (const double step : {kStep, -kStep}) {
        weights[i] += step;
        const Numbers out = Combine(batch, weights, gathered, dim, bag);
        for (int d = 0; d < dim; ++d) gradient[i] += upstream[bag * dim + d] * out[d] / (2 * step);
        weights[i] -= step;
      }
    }
  }
  return gradient;
}

}  // namespace mxrec::testing
