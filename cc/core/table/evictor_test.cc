// Bounded tables, beside a twin that sorts all its keys for every eviction.
#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "cc/core/testing/checks.h"
#include "cc/core/testing/every_way.h"
#include "cc/core/testing/tables.h"
#include "cc/core/testing/thread_pool.h"

namespace mxrec::testing {
namespace {

using Keys = std::vector<int64_t>;

TableOptions Bounded(WhenFull policy, int64_t capacity, int dim = 1) {
  TableOptions options = Options(dim);
  options.capacity = capacity;
  options.capacity_argument = "size";
  options.when_full = policy;
  options.halving_period = 10 * capacity;
  return options;
}

void Touch(Table& table, const Keys& keys, const Workers& workers = {}) {
  Train(table, keys, std::vector<float>(keys.size() * table.dim(), -1), 1, workers);
}

Keys KeysOf(const Table& table) {
  Keys keys = Save(table).keys;
  std::sort(keys.begin(), keys.end());
  return keys;
}

std::vector<double> UsageOf(const Table& table, const Keys& keys) {
  std::vector<double> usage(keys.size());
  table.Usage(keys.data(), keys.size(), usage.data(), {});
  return usage;
}

// A key's value is its number of occurrences since it last arrived.
class Twin {
 public:
  explicit Twin(const TableOptions& options) : options_(options) {}

  void Step(const Keys& batch) {
    const int64_t period = options_.halving_period;
    if (ids_ >= period && steps_ >= 16) {
      for (auto& [key, use] : keys_) use.count /= 2;
      ids_ = steps_ = 0;
    }
    ids_ += batch.size(), ++steps_, ++calls_;
    for (const int64_t key : batch) {
      Use& use = keys_[key];
      ++use.value, ++use.count;
      use.call = calls_;
      use.phase = std::min<int64_t>(255, ids_ * 256 / period);
    }
    Shrink(options_.capacity, {batch.begin(), batch.end()});
  }

  void Shrink(int64_t keep, const std::set<int64_t>& spared = {}) {
    std::vector<std::tuple<double, int64_t, uint64_t, int64_t>> order;
    for (const auto& [key, use] : keys_) {
      const int64_t phase = options_.when_full == WhenFull::kLfu ? use.phase : 0;
      if (spared.count(key) == 0) order.emplace_back(Usage(use), phase, Mix64(key), key);
    }
    std::sort(order.begin(), order.end());
    for (size_t i = 0; static_cast<int64_t>(keys_.size()) > keep; ++i) {
      keys_.erase(std::get<3>(order[i]));
    }
  }

  void Remove(const Keys& keys) {
    for (const int64_t key : keys) keys_.erase(key);
  }

  std::map<int64_t, Numbers> rows() const {
    std::map<int64_t, Numbers> rows;
    for (const auto& [key, use] : keys_) rows[key] = {use.value, Usage(use)};
    return rows;
  }

 private:
  struct Use {
    double value = 0;
    float count = 0;
    int64_t call = 0, phase = 0;
  };
  double Usage(const Use& use) const {
    return options_.when_full == WhenFull::kLru ? 1.0 * use.call : use.count;
  }

  const TableOptions options_;
  std::map<int64_t, Use> keys_;
  int64_t calls_ = 0, ids_ = 0, steps_ = 0;
};

// Skewed, and drifting with `step`.
Keys Draw(Random& random, int64_t count, int64_t capacity, int64_t step) {
  Keys keys(count);
  for (int64_t& key : keys) key = random.Below(1 + random.Below(4 * capacity)) + step * count / 8;
  return keys;
}

void Compare(const TableOptions& options, int64_t most_ids, int steps) {
  SCOPED_TRACE(Text(kWhenFullNames[static_cast<int>(options.when_full)], ", ", options.capacity));
  ThreadPool pool(2);
  HostTable table(options), replica(options);
  Twin twin(options);
  Random random(options.capacity);
  StartDeltas(table);
  for (int step = 0; step < steps; ++step) {
    SCOPED_TRACE(Text("step ", step));
    const Keys keys = Draw(random, 1 + random.Below(most_ids), options.capacity, step);
    if (random.OneIn(12)) {
      Remove(table, keys);
      twin.Remove(keys);
    } else if (random.OneIn(30)) {
      const int64_t keep = random.Below(options.capacity), size = table.stats().keys;
      ASSERT_EQ(table.Shrink(keep, pool.workers()), std::max<int64_t>(size - keep, 0));
      twin.Shrink(keep);
    } else {
      Touch(table, keys, pool.workers());
      twin.Step(keys);
    }
    if (!random.OneIn(8)) continue;
    ASSERT_TRUE(ContentsOf(table).rows == twin.rows());
    replica.Merge(SaveDelta(table).Piece(/*delta=*/true), {});
    ASSERT_TRUE(ContentsOf(replica).rows == twin.rows());
    // It goes on with other row numbers.
    if (random.OneIn(3)) Load(table, Save(replica));
    StartDeltas(table);
  }
  ASSERT_GT(table.stats().counters.evicted, options.capacity);
  ASSERT_EQ(replica.stats().left_out, 0);
}

TEST(EvictorTest, AFullTableEvictsExactlyItsLowestKeysThroughRemovalsShrinksDeltasAndRestores) {
  for (const WhenFull policy : {WhenFull::kLru, WhenFull::kLfu}) {
    Compare(Bounded(policy, 1), 1, 100);
    Compare(Bounded(policy, 20), 20, 1500);
    Compare(Bounded(policy, 4000), 1500, 200);
    Compare(OnDisk(Bounded(policy, 300), 60), 100, 400);
  }
}

TEST(EvictorTest, EveryThreadCountEvictsAlikeAndLeavesTheRowsInOneOrder) {
  EveryWay([](const Workers& workers) {
    HostTable table(Bounded(WhenFull::kLfu, 70000));
    Random random(1);
    for (int step = 0; step < 5; ++step) Touch(table, Draw(random, 40000, 70000, step), workers);
    const Keys keys = Save(table).keys;
    EXPECT_GT(table.stats().counters.evicted, 0);
    return Numbers(std::vector<double>(keys.begin(), keys.end()));
  });
}

TEST(EvictorTest, AStepSparesItsOwnKeysHoweverRare) {
  HostTable table(Bounded(WhenFull::kLfu, 3));
  Touch(table, {1, 1, 1, 2, 2, 3});
  Touch(table, {3, 4});
  ASSERT_EQ(KeysOf(table), Keys({1, 3, 4}));
  ASSERT_EQ(UsageOf(table, {1, 2, 3, 4}), Numbers({3, 0, 2, 1}));
}

TEST(EvictorTest, ABatchThatCannotFitIsRefusedAndChangesNothing) {
  TableOptions options = Bounded(WhenFull::kLru, 4);
  options.padding_keys = {0, 0, 9};
  HostTable table(options);
  Assign(table, {0, 1, 2, 3}, {5, 5, 5, 5});
  const Contents before = ContentsOf(table);
  ASSERT_ERROR(Code::kResourceExhausted, "at least 6", Touch(table, KeyRange(10, 6)));
  ASSERT_ERROR(Code::kResourceExhausted, "at least 5", Touch(table, {1, 2, 10, 11}));
  ASSERT_ERROR(Code::kResourceExhausted, "at least 5", Assign(table, {1, 2, 3, 4}, {0, 0, 0, 0}));
  ASSERT_TRUE(ContentsOf(table).rows == before.rows);
  Touch(table, {10, 11, 12, 12, 12, 9});
  ASSERT_EQ(KeysOf(table), Keys({0, 10, 11, 12}));
  ASSERT_EQ(table.Shrink(0, {}), 3);
  ASSERT_EQ(KeysOf(table), Keys({0}));
}

TEST(EvictorTest, MeasuringANormEvictsAndCountsNothing) {
  HostTable table(Bounded(WhenFull::kLfu, 2));
  Touch(table, {1, 2, 2});
  const Contents before = ContentsOf(table);
  const Looked looked = Look(table, Batch::Unpooled({3}));
  ASSERT_EQ(table.SquaredNorm({looked.Gradient()}, {}), 1);
  ASSERT_TRUE(ContentsOf(table).rows == before.rows);
}

TEST(EvictorTest, AnAdmittedKeyKeepsTheOccurrencesThatEarnedItsRow) {
  TableOptions options = Bounded(WhenFull::kLfu, 2);
  options.access_threshold = 6;
  options.count_weight = 2;
  HostTable table(options);
  Touch(table, {1, 1, 2});
  Touch(table, {1, 1, 2});
  ASSERT_EQ(UsageOf(table, {1, 2}), Numbers({4, 0}));
}

TEST(EvictorTest, ASmallerTableTakesTheBestOfASavedOneAndNoDeltaFollowsThat) {
  HostTable large(Bounded(WhenFull::kLru, 100));
  for (int64_t key = 100; key-- > 0;) Touch(large, {key});
  HostTable staged(Bounded(WhenFull::kLru, 7)), table(staged.options());
  staged.Merge(Save(large).Piece(/*delta=*/false), {});
  table.Adopt(staged, /*checkpoint=*/5);
  ASSERT_EQ(KeysOf(table), KeyRange(0, 7));
  ASSERT_EQ(table.stats().left_out, 93);
  ASSERT_EQ(table.stats().delta_base, 0);
}

TEST(EvictorTest, ScoresOfAnotherPolicyStartAfreshAndImpossibleOnesAreDamage) {
  HostTable lru(Bounded(WhenFull::kLru, 2)), lfu(Bounded(WhenFull::kLfu, 2));
  Touch(lru, {1, 2});
  Saved saved = Save(lru);
  Load(lfu, saved);
  Touch(lfu, {2, 2});
  ASSERT_EQ(UsageOf(lfu, {1, 2}), Numbers({0, 2}));
  saved.scores[0] = -1;
  ASSERT_ERROR(Code::kDataLoss, "the score of key 1", Load(lru, saved));
  saved = Save(lfu);
  saved.counters.usage.now = INT64_MAX;
  ASSERT_ERROR(Code::kDataLoss, "clock of its scores", Load(lfu, saved));
}

TEST(EvictorTest, AGradientFromBeforeAShrinkStillReachesItsKeys) {
  HostTable table(Bounded(WhenFull::kLru, 1000));
  Touch(table, KeyRange(0, 990));
  Touch(table, KeyRange(990, 10));
  const Looked looked = Look(table, Batch::Unpooled({995}));
  const int64_t bytes = table.stats().bytes;
  table.Shrink(10, {});
  ASSERT_LT(table.stats().bytes, bytes - 990 * 20);
  Apply(table, {looked.Gradient()});
  ASSERT_EQ(Read(table, {994, 995}), Floats({1, 0}));
}

TEST(EvictorTest, PendingCountsStayWithinTheirLimitAndTheOldestGo) {
  TableOptions options = Options(1);
  options.capacity = 2000;
  options.access_threshold = 2;
  HostTable table(options), resumed(options);
  StartDeltas(table);
  for (int64_t step = 0; step < 40; ++step) {
    Touch(table, KeyRange(1000 * step, 1000));
    step == 20 ? Load(resumed, Save(table)) : Touch(resumed, KeyRange(1000 * step, 1000));
    ASSERT_LE(table.stats().pending_keys, 8000);
    ASSERT_GE(table.stats().pending_keys, std::min<int64_t>(1000 * (step + 1), 5500));
  }
  ASSERT_TRUE(ContentsOf(table).pending == ContentsOf(resumed).pending);
  ASSERT_EQ(SaveDelta(table).removed.size(), 40000 - table.stats().pending_keys);
  Touch(table, {0, 35000, 39999});
  ASSERT_EQ(KeysOf(table), Keys({35000, 39999}));
}

}  // namespace
}  // namespace mxrec::testing
