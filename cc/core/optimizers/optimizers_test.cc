#include "cc/core/optimizers/optimizers.h"

#include <set>

#include "cc/core/testing/checks.h"
#include "cc/core/testing/optimizer_twin.h"
#include "cc/core/testing/random.h"

namespace mxrec::testing {
namespace {

TEST(OptimizersTest, EveryRuleHasATwin) {
  std::set<size_t> covered;
  for (const OptimizerTwin& twin : EveryOptimizer()) {
    const Optimizer optimizer = MakeOptimizer(twin.name, twin.settings);
    covered.insert(optimizer.index());
    ASSERT_EQ(twin.name, NameOf(optimizer));
  }
  ASSERT_EQ(covered.size(), std::variant_size_v<Optimizer>);
}

template <class Rule>
void CheckAgainstTwin(Rule rule, const OptimizerTwin& twin, int dim, int steps_before = 0) {
  SCOPED_TRACE(Text(twin.name, ", dim ", dim));
  Random random(dim);
  std::vector<float> values = random.Values(dim), state;
  for (int slot = 0; slot < Rule::kVectors + Rule::kScalars; ++slot) {
    state.insert(state.end(), slot < Rule::kVectors ? dim : 1, rule.Initial(slot));
  }
  RowTwin expected{values, twin.InitialState(dim)};
  for (int step = 1; step <= 5; ++step) {
    const std::vector<float> gradient = random.Values(dim);
    const float rate = 0.05f * step;
    rule.Prepare(rate, steps_before + step);
    float* const scalars = state.data() + Rule::kVectors * dim;
    if constexpr (Rule::kScalars > 0)
      rule.Advance(scalars, SumOfSquares(gradient.data(), dim) / dim);
    rule.Update({dim, gradient.data(), values.data(), state.data(), scalars});
    twin.Update(gradient, rate, steps_before + step, expected);
    ASSERT_TRUE(AllNear(values, expected.values, 5e-5));
    ASSERT_TRUE(AllNear(state, expected.state, 5e-5));
  }
}

TEST(OptimizersTest, EveryRuleFollowsKerasFormulas) {
  for (OptimizerTwin twin : EveryOptimizer()) {
    twin.weight_decay = 0;  // The update kernel applies it, before any rule.
    for (const int dim : {1, 16, 37}) {
      std::visit([&](auto rule) { CheckAgainstTwin(rule, twin, dim); },
                 MakeOptimizer(twin.name, twin.settings));
    }
  }
}

TEST(OptimizersTest, NadamFollowsItsScheduleLateInTraining) {
  const OptimizerTwin twin{"nadam", {{"beta_1", 0.999}, {"beta_2", 0.999}, {"epsilon", 0.05}}};
  for (const int steps : {100, 447, 5000}) CheckAgainstTwin(Nadam(twin.settings), twin, 4, steps);
}

TEST(OptimizersTest, AnUnknownRuleOrAMissingSettingIsNamed) {
  const Hyperparameters settings({{"epsilon", 1e-7}});
  ASSERT_ERROR(Code::kInvalidArgument, "'lamb'", MakeOptimizer("lamb", settings));
  ASSERT_ERROR(Code::kInvalidArgument, "'initial_accumulator_value'",
               MakeOptimizer("adagrad", settings));
}

}  // namespace
}  // namespace mxrec::testing
