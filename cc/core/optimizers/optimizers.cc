#include "cc/core/optimizers/optimizers.h"

#include "cc/core/base/error.h"

namespace mxrec {
namespace {

template <size_t kFrom>
std::optional<Optimizer> Find(const std::string& name, const Hyperparameters& hyperparameters) {
  if constexpr (kFrom == std::variant_size_v<Optimizer>) {
    return std::nullopt;
  } else {
    using Rule = std::variant_alternative_t<kFrom, Optimizer>;
    if (name == Rule::kName) return Rule(hyperparameters);
    return Find<kFrom + 1>(name, hyperparameters);
  }
}

}  // namespace

double Hyperparameters::operator[](const std::string& name) const {
  const auto found = values_.find(name);
  if (found != values_.end()) return found->second;
  if (!otherwise_) FailInvalid("The optimizer needs a value for '", name, "'.");
  return *otherwise_;
}

double Hyperparameters::Or(const std::string& name, double absent) const {
  return values_.count(name) > 0 ? values_.at(name) : absent;
}

// Keras keeps the product of all steps' momenta in a variable. It follows from the step count, so a
// table need not store it.
void Nadam::Prepare(float learning_rate, int64_t step) {
  // From here on the momentum is beta_1, to a float's precision.
  constexpr int64_t kWarmUp = 450;
  const int64_t rising = std::min(step, kWarmUp);
  double product = std::pow(double{beta_1}, step), lag = 0.5;
  for (int64_t i = 0; i < rising; ++i) product *= 1 - (lag *= 0.96);
  const double momentum = beta_1 * (1 - lag), next = beta_1 * (1 - 0.96 * lag);
  rate = learning_rate;
  of_first = next / (1 - product * next);
  of_gradient = (1 - momentum) / (1 - product);
  of_second = 1 / (1 - std::pow(double{beta_2}, step));
}

Optimizer MakeOptimizer(const std::string& name, const Hyperparameters& hyperparameters) {
  const std::optional<Optimizer> found = Find<0>(name, hyperparameters);
  if (!found) FailInvalid("There is no optimizer named '", name, "'.");
  return *found;
}

std::optional<Optimizer> StandInOptimizer(const std::string& name) {
  return Find<0>(name, {{{"initial_accumulator_value", 0.1}}, /*otherwise=*/0});
}

const char* NameOf(const Optimizer& optimizer) {
  return std::visit([](const auto& rule) { return rule.kName; }, optimizer);
}

}  // namespace mxrec
