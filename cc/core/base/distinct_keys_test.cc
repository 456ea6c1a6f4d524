#include "cc/core/base/distinct_keys.h"

#include <unordered_set>

#include "cc/core/testing/random.h"
#include "cc/core/testing/test.h"

namespace mxrec::testing {
namespace {

TEST(CountDistinctAgreesWithASet) {
  Random random(2);
  for (const int64_t count : {0, 1, 8, 9, 1000}) {
    for (const int64_t values : {1, 50, 1 << 20}) {
      std::vector<int64_t> keys(count);
      for (int64_t& key : keys) key = random.Below(values) << 40;
      CHECK_EQ(CountDistinct(keys), std::unordered_set<int64_t>(keys.begin(), keys.end()).size());
    }
  }
}

}  // namespace
}  // namespace mxrec::testing
