#include "cc/core/sharding/key_partition.h"

#include <algorithm>

#include "cc/core/testing/random.h"
#include "cc/core/testing/test.h"

namespace mxrec::testing {
namespace {

// Saved shards rely on these numbers. If this test fails, the code is wrong, never the numbers.
TEST(OwnersNeverChange) {
  std::vector<int> owners;
  for (const int64_t key : std::vector<int64_t>{0, 1, 2, -1, INT64_MIN, INT64_MAX}) {
    owners.push_back(OwnerOf(key, 1000));
  }
  CHECK_EQ(owners, {428, 435, 584, 604, 83, 843});
}

TEST(KeysOfAnyStrideSpreadEvenly) {
  for (const int ranks : {1, 2, 7, 8}) {
    for (const int64_t stride : {int64_t{1}, int64_t{ranks}, int64_t{1} << 40}) {
      Numbers shares(ranks);
      for (int64_t i = 0; i < 4000 * ranks; ++i)
        shares.at(OwnerOf(i * stride, ranks)) += 1 / 4000.0;
      CHECK_NEAR(0.04, shares, Numbers(ranks, 1));
    }
  }
}

TEST(EachOwnersKeysAreNumberedInTheOrderFirstSeen) {
  constexpr int kOwners = 5;
  Random random(1);
  std::vector<int64_t> keys(500);
  for (int64_t& key : keys) key = random.Below(200) - 100;
  DistinctKeys distinct(keys.size());
  std::vector<uint32_t> numbers(keys.size());
  distinct.Add(keys.data(), keys.size(), numbers.data());
  const auto stays = [](int64_t key) { return key % 10 == 0; };
  const KeyPartition partition(distinct, kOwners, [&](int64_t n) { return stays(distinct[n]); });

  std::vector<int64_t> sent[kOwners];
  for (size_t i = 0; i < keys.size(); ++i) {
    const auto [owner, index] = partition[numbers[i]];
    CHECK_EQ(owner, stays(keys[i]) ? KeyPartition::kNowhere : OwnerOf(keys[i], kOwners));
    if (stays(keys[i])) continue;
    std::vector<int64_t>& list = sent[owner];
    if (std::count(list.begin(), list.end(), keys[i]) == 0) list.push_back(keys[i]);
    CHECK_EQ(list.at(index), keys[i]);
  }
  for (int owner = 0; owner < kOwners; ++owner)
    CHECK_EQ(partition.counts()[owner], sent[owner].size());
}

}  // namespace
}  // namespace mxrec::testing
