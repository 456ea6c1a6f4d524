#include "cc/core/sharding/routing_plan.h"

#include <algorithm>

#include "cc/core/sharding/key_partition.h"
#include "cc/core/testing/checks.h"
#include "cc/core/testing/random.h"

namespace mxrec::testing {
namespace {

TEST(RoutingPlanTest, KeysAreNumberedOwnerByOwnerInTheOrderFirstSeen) {
  constexpr int kOwners = 5, kIds = 500, kFirst = 300;
  Random random(1);
  std::vector<int64_t> keys(kIds);
  for (int64_t& key : keys) key = random.Below(200) - 100;
  std::vector<Row> numbers(kIds);
  // Multiples of 5 are left out of the second list, and those of 10 out of both.
  const auto stays = [&](int i) { return keys[i] % (i < kFirst ? 10 : 5) == 0; };
  const auto mark = [&](size_t list) {
    for (int i = list ? kFirst : 0; i < (list ? kIds : kFirst); ++i) {
      if (stays(i)) numbers[i] = kLeftOut;
    }
  };
  const RoutingPlan::LeaveOut leave_out = mark;
  const RoutingPlan plan(
      {{&keys[0], kFirst, &numbers[0]}, {&keys[kFirst], kIds - kFirst, &numbers[kFirst]}}, kOwners,
      &leave_out);

  std::vector<int64_t> expected;
  for (int owner = 0; owner < kOwners; ++owner) {
    ASSERT_EQ(plan.Start(owner), expected.size());
    for (int i = 0; i < kIds; ++i) {
      if (stays(i) || OwnerOf(keys[i], kOwners) != owner) continue;
      if (std::count(expected.begin(), expected.end(), keys[i]) == 0) expected.push_back(keys[i]);
      ASSERT_EQ(expected.at(numbers[i]), keys[i]);
      ASSERT_EQ(plan.OwnerAt(numbers[i]), owner);
    }
  }
  ASSERT_EQ(plan.keys(), expected);
  for (int i = 0; i < kIds; ++i) ASSERT_EQ(numbers[i] == kLeftOut, stays(i));
}

}  // namespace
}  // namespace mxrec::testing
