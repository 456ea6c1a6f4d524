#include "cc/core/sharding/key_partition.h"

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

}  // namespace
}  // namespace mxrec::testing
