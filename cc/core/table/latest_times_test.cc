#include "cc/core/table/latest_times.h"

#include <vector>

#include "cc/core/testing/checks.h"
#include "cc/core/testing/random.h"

namespace mxrec::testing {
namespace {

constexpr int64_t kToday = 1'700'000'000, kDay = 86'400, kWeek = 7 * kDay, kFar = INT32_MAX;

int64_t Credible(const std::vector<int64_t>& times, int64_t now = 0) {
  LatestTimes latest(kWeek);
  for (const int64_t time : times) latest.Add(time);
  return latest.Credible(*std::max_element(times.begin(), times.end()), now);
}

TEST(LatestTimesTest, AFewTimesFarAheadOfTheOthersArePassedOver) {
  ASSERT_EQ(Credible({kToday, kFar, kToday + 5}), kToday + 5);
  ASSERT_EQ(Credible({kToday, kToday, kToday, kFar, kToday + 2 * kWeek}), kToday);
  ASSERT_EQ(Credible({kToday - kWeek, kToday - kWeek, kFar}, kToday), kToday);
}

TEST(LatestTimesTest, TimesThatManyHaveOrThatFollowOnAreTaken) {
  ASSERT_EQ(Credible({kToday, kFar}), kFar);
  ASSERT_EQ(Credible({kToday - 99 * kWeek, kToday - 9 * kWeek, kToday}), kToday);
  ASSERT_EQ(Credible({0, 0, 0, kToday}), kToday);
  ASSERT_EQ(Credible({kToday, kToday, kToday + 3 * kDay}), kToday + 3 * kDay);
  ASSERT_EQ(Credible({kToday - kWeek, kToday - kWeek, kToday + kDay}, kToday), kToday + kDay);
}

TEST(LatestTimesTest, TheVerdictDoesNotDependOnHowRanksShareTheTimes) {
  Random random(1);
  for (int round = 0; round < 300; ++round) {
    std::vector<int64_t> times(1 + random.Below(40));
    LatestTimes ranks[] = {LatestTimes(kWeek), LatestTimes(kWeek), LatestTimes(kWeek)};
    for (int64_t& time : times) {
      ranks[random.Below(3)].Add(time = kToday + random.Below(kDay << random.Below(9)));
    }
    LatestTimes all(kWeek);
    for (const LatestTimes& rank : ranks) all.Add(rank);
    ASSERT_EQ(all.Credible(*std::max_element(times.begin(), times.end()), 0), Credible(times));
  }
}

}  // namespace
}  // namespace mxrec::testing
