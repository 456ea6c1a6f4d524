// The update rules, with Keras's formulas, each for one row.
//
// To add one, write a struct like those below and list it in `Optimizer`. For the tests, add
// its formula and its settings to testing/optimizer_twin.cc. The struct declares:
//   kName      the name that the Python package asks for, also written into saved tables
//   kVectors   how many dim-wide vectors of state follow the row's values
//   kScalars   how many single floats of state a row has
//   Initial    the starting value of state vector (or, after those, scalar) `slot`
//   Prepare    work done once a step; `step` counts from 1
//   Update     a plain loop over some columns, which is vectorised for each instruction set. No
//              column may depend on another, so that threads could share a row
//   Advance    if it has scalars: updates them, before Update, from the gradient's mean square
//   IsStable   optional, for speed: see Moderate
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>
#include <string>
#include <variant>

#include "cc/core/base/host_device.h"

namespace mxrec {

class Hyperparameters {
 public:
  Hyperparameters(std::map<std::string, double> values) : values_(std::move(values)) {}
  double operator[](const std::string& name) const;
  // For a setting that a stored graph may be older than.
  double Or(const std::string& name, double absent) const;

 private:
  std::map<std::string, double> values_;
};

// `dim` columns of the row being updated. `state` holds its state vectors, one after another.
struct RowUpdate {
  int dim;
  const float* gradient;
  float* values;
  float* state;
  const float* scalars;
};

// Checking each updated row for overflow adds a quarter to a step's instructions. A table goes
// without while all its steps and all the state that it has loaded are within these limits, and its
// rule IsStable: the rule's settings then keep whatever it adds to a float below 2^103. That is
// half the gap between the largest floats, so no finite value can be carried past them.
struct Moderate {
  static constexpr float kGradient = 0x1p40f;  // a row's sum
  static constexpr float kRate = 0x1p8f;       // after Prepare
  static constexpr float kState = 0x1p50f;

  static bool IsFraction(float x) { return x >= 0 && x <= 1; }
  static bool IsEpsilon(float x) { return x >= 0x1p-40f && x <= 1; }
};

[[gnu::always_inline]] inline float SumOfSquares(const float* x, int dim) {
  // A fixed number of partial sums keeps the order of additions the same at any vector width.
  float sums[16] = {};
  int i = 0;
  for (; i + 16 <= dim; i += 16) {
#pragma omp simd
    for (int j = 0; j < 16; ++j) sums[j] += x[i + j] * x[i + j];
  }
  float quarters[4];
#pragma omp simd
  for (int j = 0; j < 4; ++j) quarters[j] = (sums[j] + sums[j + 8]) + (sums[j + 4] + sums[j + 12]);
  float total = (quarters[0] + quarters[2]) + (quarters[1] + quarters[3]);
  for (; i < dim; ++i) total += x[i] * x[i];
  return total;
}

struct RuleDefaults {
  static constexpr int kVectors = 0;
  static constexpr int kScalars = 0;
  float Initial(int /*slot*/) const { return 0; }
  void Prepare(float learning_rate, int64_t /*step*/) { rate = learning_rate; }
  bool IsStable() const { return false; }
  float rate = 0;
};

struct Sgd : RuleDefaults {
  static constexpr const char* kName = "sgd";
  explicit Sgd(const Hyperparameters&) {}
  bool IsStable() const { return true; }

  MXREC_HOT void Update(RowUpdate r) const {
#pragma omp simd
    for (int i = 0; i < r.dim; ++i) r.values[i] -= r.gradient[i] * rate;
  }
};

struct Momentum : RuleDefaults {
  static constexpr const char* kName = "momentum";
  static constexpr int kVectors = 1;
  explicit Momentum(const Hyperparameters& h) : momentum(h["momentum"]), nesterov(h["nesterov"]) {}
  // A velocity stops growing at 2^25 times its largest push.
  bool IsStable() const { return Moderate::IsFraction(momentum); }

  MXREC_HOT void Update(RowUpdate r) const {
#pragma omp simd
    for (int i = 0; i < r.dim; ++i) {
      const float push = r.gradient[i] * rate;
      const float velocity = r.state[i] = r.state[i] * momentum - push;
      r.values[i] += nesterov != 0 ? velocity * momentum - push : velocity;
    }
  }
  float momentum, nesterov;
};

struct Adagrad : RuleDefaults {
  static constexpr const char* kName = "adagrad";
  static constexpr int kVectors = 1;
  explicit Adagrad(const Hyperparameters& h)
      : initial(h["initial_accumulator_value"]), epsilon(h["epsilon"]) {}
  float Initial(int) const { return initial; }
  bool IsStable() const { return initial >= 0 && Moderate::IsEpsilon(epsilon); }

  MXREC_HOT void Update(RowUpdate r) const {
#pragma omp simd
    for (int i = 0; i < r.dim; ++i) {
      const float g = r.gradient[i];
      r.state[i] += g * g;
      r.values[i] -= rate * g / std::sqrt(r.state[i] + epsilon);
    }
  }
  float initial, epsilon;
};

// Adagrad with one accumulator a row, which gains the mean squared gradient.
struct RowwiseAdagrad : Adagrad {
  static constexpr const char* kName = "rowwise_adagrad";
  static constexpr int kVectors = 0;
  static constexpr int kScalars = 1;
  using Adagrad::Adagrad;

  MXREC_HOT void Advance(float* scalars, float mean_square) const { scalars[0] += mean_square; }
  MXREC_HOT void Update(RowUpdate r) const {
    const float scale = rate / std::sqrt(r.scalars[0] + epsilon);
#pragma omp simd
    for (int j = 0; j < r.dim; ++j) r.values[j] -= r.gradient[j] * scale;
  }
};

template <bool kAmsgrad>
struct AdamRule : RuleDefaults {
  static constexpr const char* kName = kAmsgrad ? "amsgrad" : "adam";
  static constexpr int kVectors = kAmsgrad ? 3 : 2;
  explicit AdamRule(const Hyperparameters& h)
      : beta_1(h["beta_1"]),
        beta_2(h["beta_2"]),
        gain_1(1 - h["beta_1"]),
        gain_2(1 - h["beta_2"]),
        epsilon(h["epsilon"]) {}
  // Each moment stays between its old value and what it averages.
  bool IsStable() const {
    return Moderate::IsFraction(gain_1) && Moderate::IsFraction(gain_2) &&
           Moderate::IsEpsilon(epsilon);
  }

  void Prepare(float learning_rate, int64_t step) {
    const float t = step;
    rate = learning_rate * std::sqrt(1 - std::pow(beta_2, t)) / (1 - std::pow(beta_1, t));
  }

  MXREC_HOT void Update(RowUpdate r) const {
    float* const first = r.state;
    float* const second = first + r.dim;
    float* const largest = second + r.dim;
#pragma omp simd
    for (int i = 0; i < r.dim; ++i) {
      const float g = r.gradient[i];
      first[i] += (g - first[i]) * gain_1;
      float v = second[i] += (g * g - second[i]) * gain_2;
      if constexpr (kAmsgrad) v = largest[i] = largest[i] > v ? largest[i] : v;
      r.values[i] -= first[i] * rate / (std::sqrt(v) + epsilon);
    }
  }
  float beta_1, beta_2, gain_1, gain_2, epsilon;
};

// Not stable: its state grows by a multiple of the row's values, which may be anything.
struct Ftrl : RuleDefaults {
  static constexpr const char* kName = "ftrl";
  static constexpr int kVectors = 2;
  explicit Ftrl(const Hyperparameters& h)
      : initial(h["initial_accumulator_value"]),
        power(-h["learning_rate_power"]),
        l1(h["l1_regularization_strength"]),
        l2(h["l2_regularization_strength"]),
        shrinkage(2 * h["l2_shrinkage_regularization_strength"]),
        beta(h["beta"]) {}
  float Initial(int slot) const { return slot == 0 ? initial : 0; }

  MXREC_HOT void Update(RowUpdate r) const {
    power == 0.5f ? UpdateWith<true>(r) : UpdateWith<false>(r);
  }

  template <bool kSquareRoot>
  MXREC_HOT void UpdateWith(RowUpdate r) const {
    float* const squares = r.state;
    float* const linear = squares + r.dim;
    const float ridge = 2 * (l2 + beta / (2 * rate));
#pragma omp simd
    for (int i = 0; i < r.dim; ++i) {
      const float g = r.gradient[i], w = r.values[i];
      const float before = kSquareRoot ? std::sqrt(squares[i]) : std::pow(squares[i], power);
      squares[i] += g * g;
      const float after = kSquareRoot ? std::sqrt(squares[i]) : std::pow(squares[i], power);
      const float z = linear[i] += (g + shrinkage * w) - (after - before) / rate * w;
      const float clipped = z < -l1 ? -l1 : z > l1 ? l1 : z;
      r.values[i] = (clipped - z) / (after / rate + ridge);
    }
  }
  float initial, power, l1, l2, shrinkage, beta;
};

using Optimizer =
    std::variant<Sgd, Momentum, Adagrad, RowwiseAdagrad, AdamRule<false>, AdamRule<true>, Ftrl>;

Optimizer MakeOptimizer(const std::string& name, const Hyperparameters& hyperparameters);
const char* NameOf(const Optimizer& optimizer);

}  // namespace mxrec
