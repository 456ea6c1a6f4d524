#include "cc/core/optimizers/optimizers.h"

#include "cc/core/base/error.h"

namespace mxrec {
namespace {

template <size_t kFrom>
Optimizer Find(const std::string& name, const Hyperparameters& hyperparameters) {
  if constexpr (kFrom == std::variant_size_v<Optimizer>) {
    FailInvalid("There is no optimizer named '", name, "'.");
  } else {
    using Rule = std::variant_alternative_t<kFrom, Optimizer>;
    if (name == Rule::kName) return Rule(hyperparameters);
    return Find<kFrom + 1>(name, hyperparameters);
  }
}

}  // namespace

double Hyperparameters::operator[](const std::string& name) const {
  const auto found = values_.find(name);
  if (found == values_.end()) FailInvalid("The optimizer needs a value for '", name, "'.");
  return found->second;
}

double Hyperparameters::Or(const std::string& name, double absent) const {
  return values_.count(name) > 0 ? values_.at(name) : absent;
}

Optimizer MakeOptimizer(const std::string& name, const Hyperparameters& hyperparameters) {
  return Find<0>(name, hyperparameters);
}

const char* NameOf(const Optimizer& optimizer) {
  return std::visit([](const auto& rule) { return rule.kName; }, optimizer);
}

}  // namespace mxrec
