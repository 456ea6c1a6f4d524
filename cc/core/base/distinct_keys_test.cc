#include "cc/core/base/distinct_keys.h"

#include <map>
#include <unordered_set>

#include "cc/core/testing/checks.h"
#include "cc/core/testing/random.h"
#include "cc/core/testing/thread_pool.h"

namespace mxrec::testing {
namespace {

TEST(DistinctKeysTest, CountDistinctAgreesWithASet) {
  Random random(2);
  for (const int64_t count : {0, 1, 8, 9, 1000}) {
    for (const int64_t values : {1, 50, 1 << 20}) {
      std::vector<int64_t> keys(count);
      for (int64_t& key : keys) key = random.Below(values) << 40;
      ASSERT_EQ(CountDistinct(keys), std::unordered_set<int64_t>(keys.begin(), keys.end()).size());
    }
  }
}

TEST(DistinctKeysTest, ManyThreadsGiveTheSameNumbers) {
  Random random(2);
  ThreadPool pool(3);
  for (const int64_t count : {0, 5, 2047, 2048, 50001}) {
    for (const int64_t range : {int64_t{1}, count / 3 + 1, INT64_MAX}) {
      SCOPED_TRACE(Text(count, " keys below ", range));
      std::vector<int64_t> keys(count), distinct(count), expected_keys;
      std::vector<uint32_t> numbers(count), expected;
      std::map<int64_t, uint32_t> seen;
      for (int64_t& key : keys) {
        key = random.Below(range) - 1;
        if (seen.emplace(key, seen.size()).second) expected_keys.push_back(key);
        expected.push_back(seen[key]);
      }
      distinct.resize(
          NumberKeys(keys.data(), count, numbers.data(), distinct.data(), pool.workers()));
      ASSERT_EQ(numbers, expected);
      ASSERT_EQ(distinct, expected_keys);
    }
  }
}

}  // namespace
}  // namespace mxrec::testing
