// A table that follows must step as one that was created with the leader's rule.
#include <algorithm>

#include "cc/core/testing/bag_twins.h"
#include "cc/core/testing/checks.h"
#include "cc/core/testing/random.h"
#include "cc/core/testing/tables.h"

namespace mxrec::testing {
namespace {

OptimizerTwin AdagradFrom(double initial) {
  return {"adagrad", {{"initial_accumulator_value", initial}, {"epsilon", 1e-7}}};
}

TableOptions Following(TableOptions options) {
  options.follows = true;
  options.optimizer = TableOptions().optimizer;
  return options;
}

void Follow(Table& table, int64_t id, const OptimizerTwin& twin, std::optional<int64_t> steps) {
  const float weight_decay = twin.weight_decay;
  table.Follow({id, MakeOptimizer(twin.name, twin.settings), weight_decay, steps}, {});
}

// As a file would bring it: by the rule's name alone.
SavedPiece From(const Saved& saved, const Table& table, const std::string& rule) {
  SavedPiece piece = saved.Piece(/*delta=*/false);
  piece.rule = table.RuleFor(rule);
  return piece;
}

TEST(FollowingTest, EachNewLeaderStartsItsOwnStateOverTheSameRows) {
  Random random(1);
  const std::vector<int64_t> keys = KeyRange(-5, 40);
  for (const bool on_disk : {false, true}) {
    HostTable table(Following(on_disk ? OnDisk(Options(3), 8) : Options(3)));
    int64_t id = 0;
    for (const OptimizerTwin& twin : EveryOptimizer()) {
      SCOPED_TRACE(Text(twin.name, on_disk ? " on disk" : ""));
      HostTable own(Options(3, twin));
      Assign(own, keys, Read(table, keys));
      ++id;
      for (int step = 0; step < 3; ++step) {
        const std::vector<float> upstream = random.Values(3 * keys.size());
        Follow(table, id, twin, step);
        Train(table, keys, upstream, 0.1);
        Train(own, keys, upstream, 0.1);
      }
      ASSERT_TRUE(SameBits(Flatten(ContentsOf(table).rows), Flatten(ContentsOf(own).rows)));
    }
  }
}

TEST(FollowingTest, AChangeOfRuleKeepsAllElseThatATableHolds) {
  TableOptions options = Following(Options(4200));  // so wide that it is copied in pieces
  options.when_full = WhenFull::kLfu;
  options.capacity = 1000;
  options.access_threshold = 2;
  options.eviction_threshold = 50;
  HostTable table(options);
  Follow(table, 1, {"sgd"}, 0);
  std::vector<int64_t> keys = KeyRange(0, 640), twice = KeyRange(0, 600);
  keys.insert(keys.end(), twice.begin(), twice.end());
  Train(table, keys, Random(2).Values(keys.size() * options.dim));
  const Saved before = Save(table);
  Follow(table, 2, {"rowwise_adagrad", AdagradFrom(0.5).settings}, 0);
  const Saved after = Save(table);
  ASSERT_TRUE(after.keys == before.keys && after.values == before.values);
  ASSERT_TRUE(after.times == before.times && after.scores == before.scores);
  ASSERT_EQ(after.pending.size(), 40);
  ASSERT_EQ(after.counters.inserted, 600);
  ASSERT_EQ(after.state, std::vector<float>(600, 0.5));
}

TEST(FollowingTest, LoadedStateIsKeptForALeaderThatHasTakenItsStepsAndForNoOther) {
  HostTable source(Options(1, AdagradFrom(1)));
  for (int step = 0; step < 3; ++step) Train(source, {7}, {1});
  const Saved saved = Save(source);
  const std::pair<std::optional<int64_t>, float> cases[] = {
      {0, 1}, {2, 1}, {3, 4}, {9, 4}, {std::nullopt, 4}};
  for (const auto& [steps, state] : cases) {
    SCOPED_TRACE(Text(steps.value_or(-1), " steps"));
    HostTable table(Following(Options(1)));
    table.Import(From(saved, table, "adagrad"), {});
    Assign(table, {8}, {0});
    Follow(table, 1, AdagradFrom(1), steps);
    ASSERT_EQ(Save(table).state, Floats({state, 1}));
    ASSERT_EQ(table.stats().counters.step, steps.value_or(3));
  }
}

TEST(FollowingTest, KeepingTheStateKeepsTheChainOfDeltasAndDroppingItEndsIt) {
  HostTable table(Following(Options(1)));
  Follow(table, 1, AdagradFrom(1), 0);
  Train(table, {7}, {1});
  StartDeltas(table, 5);
  Follow(table, 1, AdagradFrom(1), 1);
  ASSERT_EQ(table.stats().delta_base, 5);
  Follow(table, 2, AdagradFrom(1), 0);
  ASSERT_EQ(table.stats().delta_base, 0);
}

TEST(FollowingTest, ALeaderWhoseStateIsGoneIsRefusedUntilAReset) {
  HostTable table(Following(Options(1)));
  const auto take_turns = [&] {
    Follow(table, 1, AdagradFrom(1), 0);
    Train(table, {7}, {1});
    Follow(table, 2, {"sgd"}, 0);
    EXPECT_ERROR(Code::kFailedPrecondition, "take turns", Follow(table, 1, AdagradFrom(1), 1));
  };
  take_turns();
  table.ResetOptimizer({});
  take_turns();
  Load(table, Save(table));
  ASSERT_ERROR(Code::kFailedPrecondition, "take turns", Follow(table, 1, AdagradFrom(1), 1));
  // Rules without state lose nothing by taking turns.
  for (const int64_t id : {3, 2, 3}) Follow(table, id, {"sgd"}, 0);
}

TEST(FollowingTest, TheStateSurvivesOnlyACountThatGoesOn) {
  struct Next {
    int64_t id, steps;
    float state;  // 0 for a refusal
  };
  const Next cases[] = {{1, 0, 1}, {1, 1, 0}, {1, 2, 4}, {1, 3, 4}, {1, 9, 4},
                        {2, 0, 1}, {2, 2, 1}, {2, 3, 4}, {2, 9, 1}};
  for (const Next& next : cases) {
    SCOPED_TRACE(Text("leader ", next.id, " at ", next.steps));
    HostTable table(Following(Options(1)));
    Follow(table, 1, AdagradFrom(1), 0);
    for (int step = 0; step < 3; ++step) Train(table, {7}, {1});
    const auto follow = [&] { Follow(table, next.id, AdagradFrom(1), next.steps); };
    if (next.state == 0) {
      ASSERT_ERROR(Code::kFailedPrecondition, "set back", follow());
      continue;
    }
    follow();
    ASSERT_EQ(Save(table).state, Floats({next.state}));
  }
}

TEST(FollowingTest, ImportingRowsKeepsTheStateOfTheKeysThatStay) {
  HostTable table(Following(Options(1)));
  Follow(table, 1, AdagradFrom(1), 0);
  Train(table, {1, 2, 3}, {1, 2, 3});
  table.ImportRows(From({{9, 3, 1}, {90, 30, 10}}, table, "sgd"), {});
  Follow(table, 1, AdagradFrom(1), 1);
  const Saved saved = Save(table);
  ASSERT_EQ(saved.keys, Ints({9, 3, 1}));
  ASSERT_EQ(saved.values, Floats({90, 30, 10}));
  ASSERT_EQ(saved.state, Floats({1, 10, 2}));
  ASSERT_ERROR(Code::kDataLoss, "appears twice",
               table.ImportRows(From({{3, 3}, {0, 0}}, table, "sgd"), {}));
  ASSERT_TRUE(Save(table) == saved);
}

TEST(FollowingTest, ATableWithItsOwnOptimizerFollowsNoneAndResetsToItsOwnRule) {
  HostTable table(Options(1, AdagradFrom(3)));
  ASSERT_ERROR(Code::kInvalidArgument, "of its own", Follow(table, 1, {"sgd"}, 0));
  ASSERT_FALSE(table.RuleFor("adam"));
  Train(table, {7}, {1});
  table.ResetOptimizer({});
  ASSERT_TRUE(AllNear(Flatten(ContentsOf(table).rows), {7, -0.5, 3}, 1e-6));
  ASSERT_EQ(table.stats().counters.step, 0);
}

}  // namespace
}  // namespace mxrec::testing
