#include "cc/core/table/pending_keys.h"

#include <map>

#include "cc/core/testing/checks.h"
#include "cc/core/testing/random.h"

namespace mxrec::testing {
namespace {

TEST(PendingKeysTest, PendingKeysBehaveLikeAMapThroughGrowthAndSweeps) {
  PendingKeys pending;
  std::map<int64_t, int64_t> times;
  Random random(1);
  for (int round = 0; round < 8; ++round) {
    std::vector<PendingKeys::Entry> entries(20000);
    for (auto& entry : entries) entry = {random.Below(90000) - 45000, random.Below(100), 1};
    pending.Reserve(entries);
    for (const auto& entry : entries) {
      pending.Put(entry);
      times[int64_t{entry.key}] = entry.time;
    }
    for (int64_t key = round; key < 3000; key += 7)
      ASSERT_EQ(pending.Erase(key), times.erase(key) > 0);
    const int64_t oldest = round == 5 ? 97 : 40;
    pending.EraseIf([&](const PendingKeys::Entry& entry) { return entry.time < oldest; });
    for (auto at = times.begin(); at != times.end();)
      at = at->second < oldest ? times.erase(at) : ++at;

    ASSERT_EQ(pending.size(), times.size());
    for (const auto& [key, time] : times)
      ASSERT_TRUE(pending.Find(key) && pending.Find(key)->time == time);
    ASSERT_LE(pending.bytes(), 100 * pending.size());
  }
}

}  // namespace
}  // namespace mxrec::testing
