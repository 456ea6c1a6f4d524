#include "cc/core/table/eviction.h"

#include "cc/core/testing/checks.h"
#include "cc/core/testing/tables.h"

namespace mxrec::testing {
namespace {

constexpr int64_t kSeconds = 1'700'000'000, kMilliseconds = 1000 * kSeconds, kWeek = 7 * 86'400;

TEST(EvictionTest, AClockCountsStepsUntilItsFirstTimestampAndThenNeverGoesBack) {
  TableClock clock;
  std::vector<int64_t> read;
  for (const int64_t latest :
       std::vector<int64_t>{kNoTimestamp, kNoTimestamp, -5, kNoTimestamp, 9, 3}) {
    ASSERT_EQ(clock.CanRead(-1), read.size() > 2);
    clock = clock.After(latest);
    read.push_back(clock.now);
  }
  ASSERT_EQ(read, Ints({1, 2, -5, -5, 9, 9}));
}

TEST(EvictionTest, AKeyIsStaleFromExactlyTheThresholdOn) {
  const EvictionRule rule{10, {100}};
  ASSERT_TRUE(rule.IsStale(89) && rule.IsStale(90));
  ASSERT_TRUE(!rule.IsStale(91) && !rule.IsStale(100) && !rule.IsStale(101));
  ASSERT_TRUE((EvictionRule{0, {100}}).IsStale(100));
  ASSERT_FALSE((EvictionRule{std::nullopt, {100}}).IsStale(INT64_MIN));
}

TEST(EvictionTest, AgesBeyondAnInt64DoNotWrap) {
  ASSERT_TRUE((EvictionRule{INT64_MAX, {INT64_MAX, true}}).IsStale(INT64_MIN));
  ASSERT_FALSE((EvictionRule{1, {INT64_MIN, true}}).IsStale(INT64_MAX));
}

TEST(EvictionTest, ALeapIsRefusedOnlyWhereItWouldMakeKeysStale) {
  int asked = 0;
  const auto times = [&] {
    ++asked;
    TimeScales scales;
    scales.Add(kMilliseconds);
    return scales;
  };
  ASSERT_FALSE((EvictionRule{std::nullopt, {kSeconds, true}}).Refuses(kMilliseconds, times));
  ASSERT_FALSE((EvictionRule{kMilliseconds, {kSeconds, true}}).Refuses(kMilliseconds, times));
  ASSERT_FALSE((EvictionRule{kWeek, {kMilliseconds, true}}).Refuses(kMilliseconds, times));
  ASSERT_EQ(asked, 0);
  ASSERT_FALSE((EvictionRule{kWeek, {kMilliseconds - 1, true}}).Refuses(kMilliseconds, times));
  ASSERT_TRUE((EvictionRule{kWeek, {kSeconds, true}}).Refuses(kMilliseconds, times));
}

TableOptions Evicting() {
  TableOptions options = Options(1);
  options.eviction_threshold = kWeek;
  return options;
}

void TrainAt(Table& table, std::vector<int64_t> keys, const std::vector<int64_t>& times) {
  Looked looked = Look(table, Batch::Unpooled(std::move(keys)));
  looked.times = times;
  Apply(table, {looked.Gradient()});
}

TEST(EvictionTest, AStepThatLeapsChangesNothingUntilTheClockIsSet) {
  HostTable table(Evicting());
  ASSERT_ERROR(Code::kInvalidArgument, "set_clock",
               TrainAt(table, {1, 2}, {kSeconds, kMilliseconds}));
  ASSERT_EQ(table.stats().keys, 0);
  TrainAt(table, {1}, {kSeconds});
  const Saved before = Save(table);
  ASSERT_ERROR(Code::kInvalidArgument, "'items'", TrainAt(table, {2}, {kMilliseconds}));
  ASSERT_TRUE(Save(table) == before);
  table.SetClock(kMilliseconds);
  TrainAt(table, {2}, {kMilliseconds});
  ASSERT_EQ(table.Evict(), 1);
}

TEST(EvictionTest, SettingTheClockBackLetsKeysAndCountsFromTheFutureAge) {
  TableOptions options = Evicting();
  options.access_threshold = 2;
  HostTable table(options);
  TrainAt(table, {1, 1, 2}, std::vector(3, kMilliseconds));
  TrainAt(table, {3, 3}, std::vector(2, kSeconds - 1));
  table.SetClock(kSeconds);
  ASSERT_EQ(table.Evict(), 0);
  table.SetClock(kSeconds + kWeek - 1);
  ASSERT_EQ(table.Evict(), 1);
  ASSERT_EQ(table.stats().pending_keys, 1);
  table.SetClock(kSeconds + kWeek);
  ASSERT_EQ(table.Evict(), 1);
  ASSERT_EQ(table.stats().pending_keys, 0);
}

TEST(EvictionTest, AClockThatCountsStepsGoesOnFromWhereItIsSet) {
  HostTable table(Evicting());
  ASSERT_ERROR(Code::kInvalidArgument, "counts steps", table.SetClock(-1));
  table.SetClock(40);
  Train(table, {1}, {1});
  ASSERT_EQ(table.stats().counters.clock.now, 41);
}

}  // namespace
}  // namespace mxrec::testing
