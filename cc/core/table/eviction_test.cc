#include "cc/core/table/eviction.h"

#include "cc/core/testing/tables.h"
#include "cc/core/testing/test.h"

namespace mxrec::testing {
namespace {

constexpr int64_t kSeconds = 1'700'000'000, kMilliseconds = 1000 * kSeconds, kWeek = 7 * 86'400;

TEST(AClockCountsStepsUntilItsFirstTimestampAndThenNeverGoesBack) {
  TableClock clock;
  std::vector<int64_t> read;
  for (const int64_t latest :
       std::vector<int64_t>{kNoTimestamp, kNoTimestamp, -5, kNoTimestamp, 9, 3}) {
    CHECK_EQ(clock.CanRead(-1), read.size() > 2);
    clock = clock.After(latest);
    read.push_back(clock.now);
  }
  CHECK_EQ(read, {1, 2, -5, -5, 9, 9});
}

TEST(AKeyIsStaleFromExactlyTheThresholdOn) {
  const EvictionRule rule{10, {100}};
  CHECK(rule.IsStale(89) && rule.IsStale(90));
  CHECK(!rule.IsStale(91) && !rule.IsStale(100) && !rule.IsStale(101));
  CHECK(EvictionRule{0, {100}}.IsStale(100));
  CHECK(!EvictionRule{std::nullopt, {100}}.IsStale(INT64_MIN));
}

TEST(AgesBeyondAnInt64DoNotWrap) {
  CHECK(EvictionRule{INT64_MAX, {INT64_MAX, true}}.IsStale(INT64_MIN));
  CHECK(!EvictionRule{1, {INT64_MIN, true}}.IsStale(INT64_MAX));
}

TEST(ALeapIsRefusedOnlyWhereItWouldMakeKeysStale) {
  int asked = 0;
  const auto times = [&] {
    ++asked;
    TimeScales scales;
    scales.Add(kMilliseconds);
    return scales;
  };
  CHECK(!EvictionRule{std::nullopt, {kSeconds, true}}.Refuses(kMilliseconds, times));
  CHECK(!EvictionRule{kMilliseconds, {kSeconds, true}}.Refuses(kMilliseconds, times));
  CHECK(!EvictionRule{kWeek, {kMilliseconds, true}}.Refuses(kMilliseconds, times));
  CHECK_EQ(asked, 0);
  CHECK(!EvictionRule{kWeek, {kMilliseconds - 1, true}}.Refuses(kMilliseconds, times));
  CHECK(EvictionRule{kWeek, {kSeconds, true}}.Refuses(kMilliseconds, times));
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

TEST(AStepThatLeapsChangesNothingUntilTheClockIsSet) {
  HostTable table(Evicting());
  CHECK_FAILS(Code::kInvalidArgument, "set_clock",
              TrainAt(table, {1, 2}, {kSeconds, kMilliseconds}));
  CHECK_EQ(table.stats().keys, 0);
  TrainAt(table, {1}, {kSeconds});
  const Saved before = Save(table);
  CHECK_FAILS(Code::kInvalidArgument, "'items'", TrainAt(table, {2}, {kMilliseconds}));
  CHECK(Save(table) == before);
  table.SetClock(kMilliseconds);
  TrainAt(table, {2}, {kMilliseconds});
  CHECK_EQ(table.Evict(), 1);
}

TEST(SettingTheClockBackLetsKeysAndCountsFromTheFutureAge) {
  TableOptions options = Evicting();
  options.access_threshold = 2;
  HostTable table(options);
  TrainAt(table, {1, 1, 2}, std::vector(3, kMilliseconds));
  TrainAt(table, {3, 3}, std::vector(2, kSeconds - 1));
  table.SetClock(kSeconds);
  CHECK_EQ(table.Evict(), 0);
  table.SetClock(kSeconds + kWeek - 1);
  CHECK_EQ(table.Evict(), 1);
  CHECK_EQ(table.stats().pending_keys, 1);
  table.SetClock(kSeconds + kWeek);
  CHECK_EQ(table.Evict(), 1);
  CHECK_EQ(table.stats().pending_keys, 0);
}

TEST(AClockThatCountsStepsGoesOnFromWhereItIsSet) {
  HostTable table(Evicting());
  CHECK_FAILS(Code::kInvalidArgument, "counts steps", table.SetClock(-1));
  table.SetClock(40);
  Train(table, {1}, {1});
  CHECK_EQ(table.stats().counters.clock.now, 41);
}

}  // namespace
}  // namespace mxrec::testing
