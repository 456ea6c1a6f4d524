// Absent rows, against a twin that takes every step of every row, in double.
#include "cc/core/table/absent_rows.h"

#include <cmath>

#include "cc/core/testing/checks.h"
#include "cc/core/testing/every_way.h"
#include "cc/core/testing/tables.h"

namespace mxrec::testing {
namespace {

// With these, a table has a period of 16.
constexpr int kWide = 2048, kKeys = 400, kPeriod = 16;
constexpr int64_t kTrained = -1;

TableOptions Decaying(int dim, const OptimizerTwin& optimizer, GradientTransform penalty = {}) {
  TableOptions options = Options(dim, optimizer);
  options.decays_absent_rows = true;
  options.transform = penalty;
  return options;
}

void FillWithOnes(Table& table, int64_t keys = kKeys) {
  Assign(table, KeyRange(0, keys), std::vector<float>(keys * table.dim(), 1));
}

// Steps in which keys from 0 on are absent.
void TrainOthers(Table& table, int steps, float rate, const Workers& workers = {}, int ids = 1) {
  for (int step = 0; step < steps; ++step) {
    Train(table, std::vector(ids, kTrained), std::vector<float>(ids * table.dim()), rate, workers);
  }
}

Numbers FirstValues(const Table& table, int64_t keys = kKeys) {
  Numbers firsts;
  for (int64_t key = 0; key < keys; ++key) firsts.push_back(Read(table, {key})[0]);
  return firsts;
}

// How many of the first `steps` a key has had, once they are over.
int StepsHad(int64_t key, int steps) {
  while (steps > 0 && TurnBits(key) % kPeriod != (steps - 1u) % kPeriod) --steps;
  return steps;
}

TEST(AbsentRowsTest, TheVisitsOfALargeTableFollowTheBatch) {
  ASSERT_EQ(DecayPeriod(0, 16, 0), 1);
  ASSERT_EQ(DecayPeriod(16384, 1, 1), 1);
  ASSERT_EQ(DecayPeriod(4096, 64, 1), 1);
  ASSERT_EQ(DecayPeriod(4097, 64, 1), 2);
  ASSERT_EQ(DecayPeriod(kKeys, kWide, 1), kPeriod);
  for (const int64_t keys : {4'000'000, 40'000'000, 2'000'000'000}) {
    for (const int64_t ids : {256, 4096, 131072}) {
      const double visits = 1.0 * keys / DecayPeriod(keys, 64, ids);
      ASSERT_TRUE(visits > ids / 24.0 && visits <= ids / 12.0);
    }
  }
}

TEST(AbsentRowsTest, ASmallTableWithAPenaltyStepsEveryRowByItsRule) {
  constexpr int kDim = 3;
  for (const OptimizerTwin& twin : EveryOptimizer()) {
    SCOPED_TRACE(twin.name);
    HostTable table(Decaying(kDim, twin, {0.125, 0.25}));
    RowTwin row{{0.9, -1.3, 2.1}, twin.InitialState(kDim)};
    Assign(table, {7}, {0.9, -1.3, 2.1});
    for (int step = 1; step <= 5; ++step) {
      Numbers gradient;
      for (const double w : row.values) gradient.push_back(0.125 * ((w > 0) - (w < 0)) + 0.5 * w);
      twin.Update(gradient, 0.1, step, row);
    }
    TrainOthers(table, 5, 0.1);
    row.values.insert(row.values.end(), row.state.begin(), row.state.end());
    ASSERT_TRUE(AllNear(ContentsOf(table).rows.at(7), row.values, 1e-5));
  }
}

TEST(AbsentRowsTest, WeightDecayLeavesTheStateOfAbsentRowsAloneAndShrinksRowsYetToCome) {
  TableOptions options =
      Decaying(1, {"momentum", {{"momentum", 0.5}, {"nesterov", 0}}, /*weight_decay=*/0.5});
  options.initializer = {Initializer::Kind::kUniform, 1, 0};
  options.padding_keys = {2};
  HostTable table(options);
  Assign(table, {2}, {1});
  Train(table, {1}, {-0.25});
  TrainOthers(table, 2, 1);
  ASSERT_TRUE(SameBits(ContentsOf(table).rows.at(1), {0.75 / 4, 0.25}));
  ASSERT_EQ(Read(table, {2, 3}), Floats({1, 0.125}));
  Train(table, {3}, {0});
  ASSERT_EQ(Read(table, {3}), Floats({0.0625}));
}

TEST(AbsentRowsTest, AtItsTurnARowOfALargeTableHasHadEveryStepOfWeightDecay) {
  const TableOptions options = Decaying(kWide, {"sgd", {}, /*weight_decay=*/0.1});
  for (const auto& [stored, steps] : {std::pair{options, 37}, {OnDisk(options, 10), 9}}) {
    Numbers expected;
    for (int key = 0; key < kKeys; ++key) expected.push_back(std::pow(0.95, StepsHad(key, steps)));
    const Numbers actual = EveryWay([&stored = stored, steps = steps](const Workers& workers) {
      HostTable table(stored);
      FillWithOnes(table);
      TrainOthers(table, steps, 0.5, workers);
      return FirstValues(table);
    });
    ASSERT_TRUE(AllNear(actual, expected, 1e-6));
  }
}

TEST(AbsentRowsTest, ARowInEveryBatchDecaysOnceAStep) {
  HostTable table(Decaying(kWide, {"sgd", {}, /*weight_decay=*/0.1}));
  FillWithOnes(table);
  for (int step = 0; step < 20; ++step) Train(table, {0, 1}, std::vector<float>(2 * kWide), 0.5);
  ASSERT_TRUE(AllNear(FirstValues(table, 2), Numbers(2, std::pow(0.95, 20)), 1e-6));
}

TEST(AbsentRowsTest, AShortBatchDoesNotLengthenThePeriod) {
  constexpr int kIds = 1400;  // which pay for a period of 4
  HostTable steady(Decaying(kWide, {"sgd", {}, 0.1})), uneven(steady.options());
  for (HostTable* const table : {&steady, &uneven}) {
    FillWithOnes(*table);
    TrainOthers(*table, 5, 0.5, {}, kIds);
    TrainOthers(*table, 1, 0.5, {}, table == &steady ? kIds : 1);
  }
  ASSERT_TRUE(SameBits(FirstValues(uneven), FirstValues(steady)));
}

SERIAL_TEST(AbsentRowsTest, AVisitTakesARowAboutAsFarAsEveryStepOfThePenaltyWould) {
  constexpr int kSteps = 3 * kPeriod;
  for (OptimizerTwin twin : EveryOptimizer()) {
    // Ftrl would set the assigned value aside at its first step. It has the next test.
    if (twin.name == "ftrl") continue;
    for (const GradientTransform penalty : {GradientTransform{0, 0.05}, {0.1, 0}}) {
      SCOPED_TRACE(Text(twin.name, " with l1 ", penalty.l1));
      HostTable table(Decaying(kWide, twin, penalty));
      FillWithOnes(table);
      TrainOthers(table, kSteps, 0.004);
      RowTwin row{{1}, twin.InitialState(1)};
      Numbers path = {1.0};
      for (int step = 1; step <= kSteps; ++step) {
        twin.Update({penalty.l1 + 2 * penalty.l2 * row.values[0]}, 0.004, step, row);
        path.push_back(row.values[0]);
      }
      Numbers shares;
      for (int key = 0; key < 40; ++key) {
        shares.push_back((1 - Read(table, {key})[0]) / (1 - path[StepsHad(key, kSteps)]));
      }
      // A visit takes each step as long as the last, so a rule that gathers speed goes further.
      ASSERT_TRUE(AllNear(shares, Numbers(shares.size(), 1), 0.125));
    }
  }
}

TEST(AbsentRowsTest, AVisitNeverPassesZeroAndHasTheSameBitsEveryWay) {
  for (const GradientTransform penalty : {GradientTransform{0, 5}, {5, 0}}) {
    const Numbers values = EveryWay([&](const Workers& workers) {
      HostTable table(Decaying(kWide, EveryOptimizer()[6], penalty));
      FillWithOnes(table);
      TrainOthers(table, 2 * kPeriod, 0.5, workers);
      return FirstValues(table);
    });
    ASSERT_GE(*std::min_element(values.begin(), values.end()), 0);
    ASSERT_LT(*std::max_element(values.begin(), values.end()), 0.05);
  }
}

SERIAL_TEST(AbsentRowsTest, FtrlKeepsWhatAVisitHasDone) {
  for (const OptimizerTwin& twin : EveryOptimizer()) {
    if (twin.name != "ftrl") continue;
    TableOptions options = Decaying(kWide, twin, {0, 0.05});
    HostTable table(options);
    Train(table, KeyRange(0, kKeys), std::vector<float>(kKeys * kWide, -3), 0.1);
    const double trained = Read(table, {0})[0];
    TrainOthers(table, 2 * kPeriod, 0.1);
    const double visited = Read(table, {0})[0];
    ASSERT_TRUE(visited > 0 && visited < 0.95 * trained);
    Train(table, {0}, std::vector<float>(kWide), 0.1);
    ASSERT_TRUE(AllNear(Numbers(1, Read(table, {0})[0] / visited), Numbers(1, 1), 0.03));
  }
}

TEST(AbsentRowsTest, ANormCountsThePenaltyOfAbsentRows) {
  for (const auto& [keys, tolerance] : {std::pair{100, 1e-6}, {kKeys, 0.25}}) {
    HostTable table(Decaying(kWide, {"sgd"}, {0, 0.5}));
    FillWithOnes(table, keys);
    Looked looked = Look(table, Batch::Unpooled({0}));
    looked.upstream.assign(kWide, 0);
    const double norm = table.SquaredNorm({looked.Gradient()}, {});
    ASSERT_TRUE(AllNear(Numbers(1, norm / kWide / keys), Numbers(1, 1), tolerance));
  }
}

TEST(AbsentRowsTest, AVisitIsInTheDeltaButIsNoUseOfAKey) {
  TableOptions options = Decaying(kWide, {"sgd", {}, /*weight_decay=*/0.1});
  options.eviction_threshold = 100;
  options.capacity = 1000;
  options.when_full = WhenFull::kLru;
  HostTable table(options);
  FillWithOnes(table);
  TrainOthers(table, 1, 0.5);
  const Saved before = Save(table);
  StartDeltas(table);
  TrainOthers(table, 3, 0.5);
  const Saved after = Save(table), delta = SaveDelta(table);
  std::vector<int64_t> changed;
  for (int i = 0; i < kKeys; ++i) {
    ASSERT_EQ(after.times[i], before.times[i]);
    ASSERT_EQ(after.scores[i], before.scores[i]);
    if (after.values[i * kWide] != before.values[i * kWide]) changed.push_back(after.keys[i]);
  }
  changed.push_back(kTrained);
  ASSERT_TRUE(changed.size() > 50 && changed.size() < 100);
  ASSERT_EQ(delta.keys, changed);
}

TEST(AbsentRowsTest, ARestoredTableGoesOnToTheBit) {
  TableOptions options = Decaying(kWide, EveryOptimizer()[7], {0, 0.05});
  options.initializer = {Initializer::Kind::kUniform, -1, 2};
  HostTable table(options), restored(options);
  FillWithOnes(table);
  TrainOthers(table, 3, 0.1, {}, 1400);
  Load(restored, Save(table));
  for (HostTable* const each : {&table, &restored}) {
    TrainOthers(*each, 3, 0.1);
    Train(*each, {kKeys}, std::vector<float>(kWide, 1), 0.1);
  }
  ASSERT_TRUE(Save(table) == Save(restored));
}

}  // namespace
}  // namespace mxrec::testing
