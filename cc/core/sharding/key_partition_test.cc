#include "cc/core/sharding/key_partition.h"

#include "cc/core/testing/checks.h"

namespace mxrec::testing {
namespace {

// Saved shards rely on these numbers. If this test fails, the code is wrong, never the numbers.
TEST(KeyPartitionTest, OwnersNeverChange) {
  std::vector<int> owners;
  for (const int64_t key : std::vector<int64_t>{0, 1, 2, -1, INT64_MIN, INT64_MAX}) {
    owners.push_back(OwnerOf(key, 1000));
  }
  ASSERT_EQ(owners, std::vector<int>({428, 435, 584, 604, 83, 843}));
}

TEST(KeyPartitionTest, KeysOfAnyStrideSpreadEvenly) {
  for (const int ranks : {1, 2, 7, 8}) {
    for (const int64_t stride : {int64_t{1}, int64_t{ranks}, int64_t{1} << 40}) {
      Numbers shares(ranks);
      for (int64_t i = 0; i < 4000 * ranks; ++i)
        shares.at(OwnerOf(i * stride, ranks)) += 1 / 4000.0;
      ASSERT_TRUE(AllNear(shares, Numbers(ranks, 1), 0.04));
    }
  }
}

}  // namespace
}  // namespace mxrec::testing
