// Whole steps, through the kernels, under every rule.
#include "cc/core/kernels/kernels.h"
#include "cc/core/testing/bag_twins.h"
#include "cc/core/testing/checks.h"
#include "cc/core/testing/every_way.h"
#include "cc/core/testing/tables.h"

namespace mxrec::testing {
namespace {

struct Step {
  std::vector<int64_t> keys;
  std::vector<float> upstream;
  float rate;
};

// Keys repeat within a step, and miss some steps.
std::vector<Step> RandomSteps(int count, int64_t ids, int dim) {
  Random random(dim);
  std::vector<Step> steps(count);
  for (Step& step : steps) {
    for (int64_t i = 0; i < ids; ++i) step.keys.push_back(random.Below(ids));
    // Sums of these are exact. Adam would magnify the rounding error of one that nearly cancels.
    for (int64_t i = 0; i < ids * dim; ++i)
      step.upstream.push_back(random.Below(8193) / 4096.f - 1);
    step.rate = 0.05 * (1 + random.Below(6));
  }
  return steps;
}

Numbers WholeState(const Table& table) {
  const Saved saved = Save(table);
  Numbers all = saved.values;
  all.insert(all.end(), saved.state.begin(), saved.state.end());
  return all;
}

void CheckAgainstTwin(const OptimizerTwin& twin, int dim, const std::vector<Step>& steps) {
  SCOPED_TRACE(
      Text(twin.name, " (row ", &twin - EveryOptimizer().data(), " of the list), dim ", dim));
  TableOptions options = Options(dim, twin);
  options.initializer = {Initializer::Kind::kUniform, -1, 2};
  Saved saved;
  EveryWay([&](const Workers& workers) {
    HostTable table(options);
    for (const Step& step : steps) Train(table, step.keys, step.upstream, step.rate, workers);
    saved = Save(table, workers);
    return WholeState(table);
  });

  const HostTable untrained(options);
  std::map<int64_t, RowTwin> rows;
  for (size_t t = 0; t < steps.size(); ++t) {
    std::map<int64_t, Numbers> sums;
    AddGradientTwin(Batch::Unpooled(steps[t].keys), {}, steps[t].upstream, dim, 1, sums);
    for (const auto& [key, sum] : sums) {
      if (rows.count(key) == 0) rows[key] = {Read(untrained, {key}), twin.InitialState(dim)};
      twin.Update(sum, steps[t].rate, t + 1, rows[key]);
    }
  }
  ASSERT_EQ(saved.keys.size(), rows.size());
  Numbers values, state;
  for (const int64_t key : saved.keys) {
    const RowTwin& row = rows.at(key);
    values.insert(values.end(), row.values.begin(), row.values.end());
    state.insert(state.end(), row.state.begin(), row.state.end());
  }
  ASSERT_TRUE(AllNear(saved.values, values, 5e-5));
  ASSERT_TRUE(AllNear(saved.state, state, 5e-5));
}

TEST(TableStepTest, EveryOptimizerFollowsKerasFormulas) {
  for (const int dim : {1, 3, 8, 15, 16, 17, 32, 64, 65, 128, 133}) {
    const std::vector<Step> steps = RandomSteps(5, 20, dim);
    for (const OptimizerTwin& twin : EveryOptimizer()) CheckAgainstTwin(twin, dim, steps);
  }
}

TEST(TableStepTest, AStepOfManyTasksFollowsTheSameFormulas) {
  for (const int tasks : {5, 14}) {
    const std::vector<Step> steps = RandomSteps(2, tasks * RowsPerTask(3), 3);
    for (const OptimizerTwin& twin : EveryOptimizer()) {
      if (twin.name == "rowwise_adagrad" || twin.name == "amsgrad")
        CheckAgainstTwin(twin, 3, steps);
    }
  }
}

TEST(TableStepTest, TheWidestRowFollowsTheSameFormulas) {
  const std::vector<Step> steps = RandomSteps(2, 2, kMaxTableDim);
  for (const OptimizerTwin& twin : EveryOptimizer()) CheckAgainstTwin(twin, kMaxTableDim, steps);
}

TEST(TableStepTest, GradientsAreSummedBeforeANonLinearUpdate) {
  HostTable table(Options(1, {"adagrad", {{"initial_accumulator_value", 0}, {"epsilon", 0}}}));
  Train(table, {5, 5}, {1, 2});
  ASSERT_EQ(Save(table).values, Floats({-1}));
  ASSERT_EQ(Save(table).state, Floats({9}));
}

TEST(TableStepTest, AnUntouchedRowKeepsItsValuesAndMoments) {
  TableOptions options =
      Options(1, {"adam", {{"beta_1", 0.9}, {"beta_2", 0.999}, {"epsilon", 1e-7}}});
  options.weight_decay = 0.5;
  HostTable table(options);
  Train(table, {1}, {1});
  const Saved before = Save(table);
  Train(table, {2}, {1});
  Remove(table, {2});
  ASSERT_EQ(Save(table).values, before.values);
  ASSERT_EQ(Save(table).state, before.state);
}

StepOutcome StepOnce(Table& table, Batch batch, std::vector<float> upstream, float rate,
                     const Workers& workers = {}, float scale = 1) {
  Looked looked = Look(table, std::move(batch));
  looked.upstream = std::move(upstream);
  KeyGradient gradient = looked.Gradient();
  gradient.gradient.scale = scale;
  return Apply(table, {gradient}, rate, workers);
}

TEST(TableStepTest, ARowWhoseSumOverflowsInAnyColumnIsKeptAndTheOthersStep) {
  for (const OptimizerTwin& optimizer : EveryOptimizer()) {
    for (const int dim : {1, 3, 8, 21, 64}) {
      SCOPED_TRACE(Text(optimizer.name, ", dim ", dim));
      EveryWay([&](const Workers& workers) {
        HostTable table(Options(dim, optimizer)), twin(Options(dim, optimizer));
        for (Table* t : {&table, &twin}) Train(*t, {1, 2}, std::vector<float>(2 * dim, 1), 0.5);
        for (int column = 0; column < dim; ++column) {
          std::vector<float> upstream(3 * dim, 1);
          upstream[column] = upstream[dim + column] = 2e38;
          EXPECT_EQ(StepOnce(table, Batch::Unpooled({1, 1, 2}), upstream, 0.5, workers),
                    StepOutcome::kOverflowed);
          Train(twin, {2}, std::vector<float>(dim, 1), 0.5);
        }
        EXPECT_TRUE(SameBits(WholeState(table), WholeState(twin)));
        return WholeState(table);
      });
    }
  }
}

SERIAL_TEST(TableStepTest, NoSizeOfGradientWeightScaleRateOrValueMakesAnythingNonFinite) {
  std::vector<OptimizerTwin> optimizers = EveryOptimizer();
  optimizers.push_back({"adagrad", {{"initial_accumulator_value", 0}, {"epsilon", 0}}});
  optimizers.push_back({"adam", {{"beta_1", 0.9}, {"beta_2", 0}, {"epsilon", 1e-12}}});
  optimizers.push_back({"momentum", {{"momentum", 1}, {"nesterov", 1}}});
  optimizers.push_back({"sgd", {}, /*weight_decay=*/3});
  Random random(5);
  const auto any = [&](int one_in) -> float {
    const float sizes[] = {0, 1e-30, 1e-9, 200, 1e5, 1e12, 1e19, 1e20, 1e30, 3.4e38};
    return random.Below(one_in) > 0 ? 1 : sizes[random.Below(10)] * (random.Below(2) ? 1 : -1);
  };
  int overflowed = 0;
  for (const OptimizerTwin& optimizer : optimizers) {
    for (int trial = 0; trial < 200; ++trial) {
      SCOPED_TRACE(Text(optimizer.name, ", trial ", trial));
      const int dim = trial % 8 == 0 ? 67 : 1;
      const auto two_rows = [&](int one_in) {
        std::vector<float> rows(dim, any(one_in));
        rows.resize(2 * dim, any(one_in));
        return rows;
      };
      TableOptions options = Options(dim, optimizer);
      options.padding_idx = -1;
      HostTable table(options);
      Assign(table, {0, 1}, two_rows(1));
      for (int step = 0; step < 4; ++step) {
        Batch batch{{0, 0, 1, 0}, {0, 3, 4}, static_cast<Mode>(random.Below(3))};
        if (random.Below(2)) batch.weights = {any(6), any(6), any(6), any(6)};
        batch.offsets.back() = batch.size();
        if (!batch.weights.empty()) batch.weights.resize(batch.size());
        overflowed +=
            StepOnce(table, batch, two_rows(3), any(6), {}, any(6)) == StepOutcome::kOverflowed;
        for (const double value : WholeState(table)) ASSERT_TRUE(std::isfinite(value));
        if (random.Below(4) == 0) Load(table, Save(table));
      }
    }
  }
  ASSERT_GT(overflowed, 100);
}

TEST(TableStepTest, AVelocityLeftByAHugeStepCannotOverflowAnOrdinaryOneEvenAfterALoad) {
  for (const bool load : {false, true}) {
    HostTable table(Options(1, {"momentum", {{"momentum", 0.9}, {"nesterov", 0}}}));
    ASSERT_EQ(StepOnce(table, Batch::Unpooled({1}), {2e38}, 1), StepOutcome::kApplied);
    if (load) Load(table, Save(table));
    ASSERT_EQ(StepOnce(table, Batch::Unpooled({1}), {1}, 1), StepOutcome::kOverflowed);
    ASSERT_EQ(Read(table, {1}), Floats({-2e38}));
  }
}

TEST(TableStepTest, LargeValuesThatStayFiniteAndThoseThatNeverWereDoNotHoldARowBack) {
  HostTable table(Options(4));
  Assign(table, {1, 2}, {0, 0, 0, 0, -INFINITY, 0, 0, 0});
  ASSERT_EQ(StepOnce(table, Batch::Unpooled({1, 2}), {3e38, 3e38, 3e38, 3e38, 1, 1, 1, 1}, 1),
            StepOutcome::kApplied);
  ASSERT_EQ(Read(table, {1, 2}), Floats({-3e38, -3e38, -3e38, -3e38, -INFINITY, -1, -1, -1}));
}

TEST(TableStepTest, UpToTheLimitASumHasTheBitsOfALoop) {
  float sum = 0;
  for (int i = 0; i < kLongSum; ++i) sum += 0.1f;
  HostTable table(Options(1));
  Assign(table, {1}, {0.1});
  const Batch batch{std::vector<int64_t>(3 * kLongSum, 1), {0, kLongSum, 3 * kLongSum}};
  ASSERT_EQ(Look(table, batch).out[0], sum);

  std::vector<int64_t> keys(kLongSum, 2);
  keys.resize(3 * kLongSum, 3);
  Train(table, keys, std::vector(keys.size(), 0.1f));
  ASSERT_EQ(Read(table, {2}), Floats({-sum}));
}

TEST(TableStepTest, AHotKeyGetsTheSameBitsInASmallStepAsInALargeOne) {
  for (const int dim : {1, 8}) {
    TableOptions options = Options(dim);
    options.padding_idx = -1;
    HostTable small(options), large(options);
    std::vector<int64_t> keys(30'000, 1);
    Train(small, keys, std::vector(keys.size() * dim, 0.1f));
    keys.resize(600'000, -1);
    Train(large, keys, std::vector(keys.size() * dim, 0.1f));
    ASSERT_TRUE(AllNear(Read(small, {1}), Numbers(dim, -3000), 1e-5));
    ASSERT_TRUE(SameBits(Read(small, {1}), Read(large, {1})));
  }
}

TEST(TableStepTest, EachColumnOfALongRunOfMaximaGoesToItsWinner) {
  constexpr int kDim = 1030, kBags = kLongSum + 1;
  HostTable table(Options(kDim));
  std::vector<float> values(2 * kDim), expected(2 * kDim);
  for (int d = 0; d < kDim; ++d) {
    const int winner = (d % 3 == 0) * kDim + d;
    values[winner] = 1;
    expected[winner] = 1 - kBags;
  }
  Assign(table, {0, 1}, values);
  Batch batch{{}, {0}, Mode::kMax};
  for (int bag = 0; bag < kBags; ++bag) {
    batch.ids.insert(batch.ids.end(), {0, 1});
    batch.offsets.push_back(batch.size());
  }
  Apply(table, {Look(table, batch).Gradient()});
  ASSERT_EQ(Read(table, {0, 1}), expected);
}

}  // namespace
}  // namespace mxrec::testing
