#include "cc/core/table/time_scales.h"

#include "cc/core/testing/checks.h"

namespace mxrec::testing {
namespace {

constexpr int64_t kSeconds = 1'700'000'000, kMilliseconds = 1000 * kSeconds;

bool Leaps(int64_t now, const std::vector<int64_t>& times) {
  TimeScales scales;
  for (const int64_t time : times) scales.Add(time);
  return scales.LeapFrom(now);
}

TEST(TimeScalesTest, ATimeInAFinerUnitLeapsFromAnyDate) {
  for (int64_t date = 1 << 27; date < 4 * kSeconds; date += date / 7) {
    for (const int64_t finer : {1000, 1'000'000, 1'000'000'000}) {
      ASSERT_TRUE(Leaps(date, {date * finer}));
      ASSERT_TRUE(Leaps(0, {date, date * finer, 0}));
    }
    ASSERT_TRUE(Leaps(date * 1000, {date * 1'000'000}));
    ASSERT_TRUE(Leaps(date, {date * 256}));
    ASSERT_FALSE(Leaps(date, {date * 128}));
  }
}

TEST(TimeScalesTest, CountersMissingTimesAndWideSpreadsInOneUnitDoNot) {
  ASSERT_FALSE(Leaps(3, {1, 100'000, 90'000'000}));
  ASSERT_FALSE(Leaps(5, {kMilliseconds, 0, -1, INT64_MIN}));
  ASSERT_FALSE(Leaps(kMilliseconds, {kSeconds, kMilliseconds + 1}));
  ASSERT_FALSE(Leaps(0, {200'000'000, 9'000'000'000, 400'000'000'000, kMilliseconds}));
  ASSERT_FALSE(Leaps(0, {}));
}

}  // namespace
}  // namespace mxrec::testing
