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
//   Repeat     optional, after Prepare: changes the settings so that one Update leaves the state as
//              `steps` steps of one gradient would, and moves the row as the last of them would. It
//              serves the penalty of absent rows. Without it, their state advances by one step
//   IsStable   optional, for speed: see SafeRange
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>

#include "cc/core/base/host_device.h"

namespace mxrec {

class Hyperparameters {
 public:
  // Without `otherwise`, it is an error to ask for a setting that is not among `values`.
  Hyperparameters(std::map<std::string, double> values, std::optional<double> otherwise = {})
      : values_(std::move(values)), otherwise_(otherwise) {}
  double operator[](const std::string& name) const;
  // For a setting that a stored graph may be older than.
  double Or(const std::string& name, double absent) const;

 private:
  std::map<std::string, double> values_;
  std::optional<double> otherwise_;
};

// `dim` columns of the row being updated. `state` holds its state vectors, one after another.
struct RowUpdate {
  int dim;
  const float* gradient;
  float* values;
  float* state;
  const float* scalars;
};

// The limits within which an update cannot overflow.
//
// Checking each updated row for overflow adds a quarter to a step's instructions. A table skips the
// check if its rule IsStable, and all its steps and all the state that it has loaded have been
// within these limits. The rule then adds less than 2^103 to any float. That is half the gap
// between the largest floats, so no finite value can become infinite.
struct SafeRange {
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
  // Whether Update sets the values from the state, and does not add to them. See Ftrl.
  static constexpr bool kSetsValues = false;
  float Initial(int /*slot*/) const { return 0; }
  void Prepare(float learning_rate, int64_t /*step*/) { rate = learning_rate; }
  void Repeat(float /*steps*/) {}
  bool IsStable() const { return false; }
  float rate = 0;
  float gradient_scale = 1;  // what Repeat wants the gradient multiplied by
};

// 1 + x + ... + x^(terms - 1)
inline float GeometricSum(float x, float terms) {
  return x == 1 ? terms : (1 - std::pow(x, terms)) / (1 - x);
}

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
  bool IsStable() const { return SafeRange::IsFraction(momentum); }

  void Repeat(float steps) {
    rate *= GeometricSum(momentum, steps);
    momentum = std::pow(momentum, steps);
    nesterov = 0;
  }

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
  bool IsStable() const { return initial >= 0 && SafeRange::IsEpsilon(epsilon); }
  void Repeat(float steps) { rate /= gradient_scale = std::sqrt(steps); }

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
    return SafeRange::IsFraction(gain_1) && SafeRange::IsFraction(gain_2) &&
           SafeRange::IsEpsilon(epsilon);
  }

  void Prepare(float learning_rate, int64_t step) {
    const float t = step;
    rate = learning_rate * std::sqrt(1 - std::pow(beta_2, t)) / (1 - std::pow(beta_1, t));
  }

  void Repeat(float steps) {
    gain_1 = 1 - std::pow(beta_1, steps);
    gain_2 = 1 - std::pow(beta_2, steps);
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
  static constexpr bool kSetsValues = true;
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

  // After Repeat, these two stand for Update. Move adds one step's move to the values, and Settle
  // makes the state one from which Update would give the values as they are.
  void Repeat(float steps) { gradient_scale = std::sqrt(steps); }
  MXREC_HOT void Move(RowUpdate r) const {
    for (int i = 0; i < r.dim; ++i) {
      r.state[i] += r.gradient[i] * r.gradient[i];
      r.values[i] -= r.gradient[i] / gradient_scale / Divisor(r.state[i]);
    }
  }
  MXREC_HOT void Settle(RowUpdate r) const {
    float* const linear = r.state + r.dim;
    for (int i = 0; i < r.dim; ++i) {
      const float w = r.values[i], z = linear[i], clipped = z < -l1 ? -l1 : z > l1 ? l1 : z;
      linear[i] = w == 0 ? clipped : -__builtin_copysignf(l1, w) - w * Divisor(r.state[i]);
    }
  }
  MXREC_HOT float Divisor(float squares) const {
    return ((power == 0.5f ? std::sqrt(squares) : std::pow(squares, power)) + beta) / rate + 2 * l2;
  }

  float initial, power, l1, l2, shrinkage, beta;
};

// Its state is the mean square, then the momentum if it has one, and then the mean if it is
// centered.
template <bool kMomentum, bool kCentered>
struct RmspropRule : RuleDefaults {
  static constexpr const char* kName =
      kCentered ? (kMomentum ? "centered_rmsprop_momentum" : "centered_rmsprop")
                : (kMomentum ? "rmsprop_momentum" : "rmsprop");
  static constexpr int kVectors = 1 + kMomentum + kCentered;
  explicit RmspropRule(const Hyperparameters& h)
      : rho(h["rho"]), gain(1 - h["rho"]), momentum(h["momentum"]), epsilon(h["epsilon"]) {}

  void Repeat(float steps) {
    gain = 1 - (rho = std::pow(rho, steps));
    if constexpr (kMomentum) rate *= GeometricSum(momentum, steps);
    momentum = std::pow(momentum, steps);
  }

  MXREC_HOT void Update(RowUpdate r) const {
    float* const velocity = r.state + r.dim;
    float* const mean = r.state + (kVectors - 1) * r.dim;
#pragma omp simd
    for (int i = 0; i < r.dim; ++i) {
      const float g = r.gradient[i];
      float variance = r.state[i] = rho * r.state[i] + gain * (g * g);
      if constexpr (kCentered) {
        mean[i] = rho * mean[i] + gain * g;
        variance -= mean[i] * mean[i];
      }
      float move = rate * g / std::sqrt(variance + epsilon);
      if constexpr (kMomentum) move = velocity[i] = momentum * velocity[i] + move;
      r.values[i] -= move;
    }
  }
  float rho, gain, momentum, epsilon;
};

struct Rmsprop : RmspropRule<false, false> {
  using RmspropRule::RmspropRule;
  // The mean square stays between its old value and the gradient's square.
  bool IsStable() const { return SafeRange::IsFraction(rho) && SafeRange::IsEpsilon(epsilon); }
};

struct Adadelta : RuleDefaults {
  static constexpr const char* kName = "adadelta";
  static constexpr int kVectors = 2;
  explicit Adadelta(const Hyperparameters& h)
      : rho(h["rho"]), gain(1 - h["rho"]), epsilon(h["epsilon"]) {}
  void Repeat(float steps) { gain = 1 - (rho = std::pow(rho, steps)); }

  MXREC_HOT void Update(RowUpdate r) const {
    float* const gradient_squares = r.state;
    float* const move_squares = gradient_squares + r.dim;
#pragma omp simd
    for (int i = 0; i < r.dim; ++i) {
      const float g = r.gradient[i];
      gradient_squares[i] = rho * gradient_squares[i] + gain * (g * g);
      const float move =
          std::sqrt(move_squares[i] + epsilon) * g / std::sqrt(gradient_squares[i] + epsilon);
      move_squares[i] = rho * move_squares[i] + gain * (move * move);
      r.values[i] -= rate * move;
    }
  }
  float rho, gain, epsilon;
};

struct Adamax : RuleDefaults {
  static constexpr const char* kName = "adamax";
  static constexpr int kVectors = 2;
  explicit Adamax(const Hyperparameters& h)
      : beta_1(h["beta_1"]), beta_2(h["beta_2"]), gain_1(1 - h["beta_1"]), epsilon(h["epsilon"]) {}

  void Prepare(float learning_rate, int64_t step) {
    rate = learning_rate / (1 - std::pow(beta_1, static_cast<float>(step)));
  }

  void Repeat(float steps) {
    gain_1 = 1 - std::pow(beta_1, steps);
    beta_2 = std::pow(beta_2, steps);
  }

  MXREC_HOT void Update(RowUpdate r) const {
    float* const first = r.state;
    float* const largest = first + r.dim;
#pragma omp simd
    for (int i = 0; i < r.dim; ++i) {
      const float g = r.gradient[i], size = std::abs(g), decayed = beta_2 * largest[i];
      first[i] += (g - first[i]) * gain_1;
      largest[i] = decayed > size ? decayed : size;
      r.values[i] -= rate * first[i] / (largest[i] + epsilon);
    }
  }
  float beta_1, beta_2, gain_1, epsilon;
};

struct Nadam : RuleDefaults {
  static constexpr const char* kName = "nadam";
  static constexpr int kVectors = 2;
  explicit Nadam(const Hyperparameters& h)
      : beta_1(h["beta_1"]), beta_2(h["beta_2"]), epsilon(h["epsilon"]) {}

  void Prepare(float learning_rate, int64_t step);

  void Repeat(float steps) {
    beta_1 = std::pow(beta_1, steps);
    beta_2 = std::pow(beta_2, steps);
  }

  MXREC_HOT void Update(RowUpdate r) const {
    float* const first = r.state;
    float* const second = first + r.dim;
#pragma omp simd
    for (int i = 0; i < r.dim; ++i) {
      const float g = r.gradient[i];
      first[i] += (g - first[i]) * (1 - beta_1);
      second[i] += (g * g - second[i]) * (1 - beta_2);
      const float ahead = of_first * first[i] + of_gradient * g;
      r.values[i] -= rate * ahead / (std::sqrt(of_second * second[i]) + epsilon);
    }
  }
  float beta_1, beta_2, epsilon;
  float of_first = 0, of_gradient = 0, of_second = 0;  // this step's corrections of bias
};

struct Lion : RuleDefaults {
  static constexpr const char* kName = "lion";
  static constexpr int kVectors = 1;
  explicit Lion(const Hyperparameters& h) : beta_1(h["beta_1"]), beta_2(h["beta_2"]) {}

  void Repeat(float steps) {
    beta_1 *= std::pow(beta_2, steps - 1);
    beta_2 = std::pow(beta_2, steps);
  }

  MXREC_HOT void Update(RowUpdate r) const {
#pragma omp simd
    for (int i = 0; i < r.dim; ++i) {
      const float g = r.gradient[i], blend = r.state[i] * beta_1 + g * (1 - beta_1);
      r.values[i] -= blend > 0 ? rate : blend < 0 ? -rate : 0;
      r.state[i] = r.state[i] * beta_2 + g * (1 - beta_2);
    }
  }
  float beta_1, beta_2;
};

using Optimizer =
    std::variant<Sgd, Momentum, Adagrad, RowwiseAdagrad, AdamRule<false>, AdamRule<true>, Ftrl,
                 Rmsprop, RmspropRule<true, false>, RmspropRule<false, true>,
                 RmspropRule<true, true>, Adadelta, Adamax, Nadam, Lion>;

// Whether the rule declares IsStable. The update without checks is compiled only for those that do.
template <class Rule>
inline constexpr bool kMayBeStable =
    !std::is_same_v<decltype(&Rule::IsStable), decltype(&RuleDefaults::IsStable)>;

Optimizer MakeOptimizer(const std::string& name, const Hyperparameters& hyperparameters);
// For a table that holds this rule's state and has yet to learn its settings. It must not step. New
// state starts as it does in Keras by default. Gives nothing if no rule has the name.
std::optional<Optimizer> StandInOptimizer(const std::string& name);
const char* NameOf(const Optimizer& optimizer);

}  // namespace mxrec
