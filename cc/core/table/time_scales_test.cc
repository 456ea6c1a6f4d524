// Timestamps in the wrong unit, and setting the clock.
#include "cc/core/table/time_scales.h"

#include <algorithm>

#include "cc/core/testing/tables.h"
#include "cc/core/testing/test.h"

namespace mxrec::testing {
namespace {

constexpr int64_t kSeconds = 1'700'000'000, kMilliseconds = 1000 * kSeconds, kWeek = 7 * 86'400;

bool Leaps(int64_t now, const std::vector<int64_t>& times) {
  TimeScales scales;
  for (const int64_t time : times) scales.Add(time);
  return scales.LeapFrom(now);
}

TEST(ATimeInAFinerUnitLeapsFromAnyDate) {
  for (int64_t date = 1 << 27; date < 4 * kSeconds; date += date / 7) {
    for (const int64_t finer : {1000, 1'000'000, 1'000'000'000}) {
      CHECK(Leaps(date, {date * finer}));
      CHECK(Leaps(0, {date, date * finer, 0}));
    }
    CHECK(Leaps(date * 1000, {date * 1'000'000}));
    CHECK(Leaps(date, {date * 256}));
    CHECK(!Leaps(date, {date * 128}));
  }
}

TEST(CountersMissingTimesAndWideSpreadsInOneUnitDoNot) {
  CHECK(!Leaps(3, {1, 100'000, 90'000'000}));
  CHECK(!Leaps(5, {kMilliseconds, 0, -1, INT64_MIN}));
  CHECK(!Leaps(kMilliseconds, {kSeconds, kMilliseconds + 1}));
  CHECK(!Leaps(0, {200'000'000, 9'000'000'000, 400'000'000'000, kMilliseconds}));
  CHECK(!Leaps(0, {}));
}

TableOptions Evicting() {
  TableOptions options = Options(1);
  options.eviction_threshold = kWeek;
  return options;
}

void TrainAt(Table& table, std::vector<int64_t> keys, const std::vector<int64_t>& times) {
  const Looked looked = Look(table, Batch::Unpooled(std::move(keys)));
  KeyGradient gradient = looked.Gradient();
  gradient.times = times.data();
  gradient.latest = *std::max_element(times.begin(), times.end());
  table.Apply({gradient}, 1, {});
}

TEST(AStepThatLeapsChangesNothingUntilTheClockIsSet) {
  Table table(Evicting());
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
  Table table(options);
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
  Table table(Evicting());
  CHECK_FAILS(Code::kInvalidArgument, "counts steps", table.SetClock(-1));
  table.SetClock(40);
  Train(table, {1}, {1});
  CHECK_EQ(table.stats().counters.clock.now, 41);
}

}  // namespace
}  // namespace mxrec::testing
