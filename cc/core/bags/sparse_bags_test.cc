#include "cc/core/bags/sparse_bags.h"

#include "cc/core/testing/checks.h"
#include "cc/core/testing/random.h"

namespace mxrec::testing {
namespace {

struct Sorted {
  Ints offsets, order;
};

Sorted Sort(const Ints& coordinates, const Ints& shape, int bag_axes) {
  const int64_t count = coordinates.size() / shape.size();
  Sorted sorted{Ints(CountSparseBags(shape.data(), bag_axes) + 1, -1), Ints(count, -1)};
  SortIntoBags(coordinates.data(), count, shape.data(), shape.size(), bag_axes,
               sorted.offsets.data(), sorted.order.data());
  return sorted;
}

TEST(SparseBagsTest, EmptyRowsAtBothEndsAreKept) {
  ASSERT_EQ(Sort({3, 0}, {5, 1}, 1).offsets, Ints({0, 0, 0, 0, 1, 1}));
  ASSERT_EQ(Sort({}, {2, 0}, 1).offsets, Ints({0, 0, 0}));
  ASSERT_EQ(Sort({}, {0, 3}, 1).offsets, Ints({0}));
}

TEST(SparseBagsTest, EntriesInAnyOrderAreGroupedAndKeepTheirOrderInABag) {
  Random random(1);
  const Ints shape = {4, 3, 5};
  Ints coordinates;
  for (int i = 0; i < 3 * 80; ++i) coordinates.push_back(random.Below(shape[i % 3]));
  const int64_t cells_in_a_bag[] = {60, 15, 5, 1};
  for (int bag_axes = 0; bag_axes <= 3; ++bag_axes) {
    Sorted expected{{0}, {}};
    for (int64_t bag = 0; bag < 60 / cells_in_a_bag[bag_axes]; ++bag) {
      for (int i = 0; i < 80; ++i) {
        const int64_t* const at = &coordinates[3 * i];
        const int64_t cell = 15 * at[0] + 5 * at[1] + at[2];
        if (cell / cells_in_a_bag[bag_axes] == bag) expected.order.push_back(i);
      }
      expected.offsets.push_back(expected.order.size());
    }
    const Sorted sorted = Sort(coordinates, shape, bag_axes);
    ASSERT_EQ(sorted.offsets, expected.offsets);
    ASSERT_EQ(sorted.order, expected.order);
  }
}

TEST(SparseBagsTest, TheReducedAxisMayBeHuge) {
  ASSERT_EQ(Sort({1, INT64_MAX - 1}, {2, INT64_MAX}, 1).offsets, Ints({0, 0, 1}));
}

TEST(SparseBagsTest, ACoordinateOutsideTheShapeIsNamed) {
  ASSERT_ERROR(Code::kInvalidArgument, "indices[1, 0] = 2", Sort({0, 0, 2, 0}, {2, 3}, 1));
  ASSERT_ERROR(Code::kInvalidArgument, "indices[0, 0] = -1", Sort({-1, 0}, {2, 3}, 1));
  ASSERT_ERROR(Code::kInvalidArgument, "indices[0, 1] = 3", Sort({0, 3}, {2, 3}, 1));
}

TEST(SparseBagsTest, ANegativeOrOversizedShapeIsNamed) {
  ASSERT_ERROR(Code::kInvalidArgument, "dense_shape[0] = -2", Sort({}, {-2, -2, 1}, 2));
  ASSERT_ERROR(Code::kInvalidArgument, "dense_shape[1] = 65536", Sort({}, {65536, 65536, 1}, 2));
  ASSERT_ERROR(Code::kInvalidArgument, "dense_shape[1]", Sort({}, {4, int64_t{1} << 62, 1}, 2));
}

}  // namespace
}  // namespace mxrec::testing
