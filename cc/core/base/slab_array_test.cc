#include "cc/core/base/slab_array.h"

#include "cc/core/testing/checks.h"

namespace mxrec::testing {
namespace {

TEST(SlabArrayTest, ItemsStartAtZeroAndNeverMoveOrOverlap) {
  // Only the ends of each item are touched, so that several slabs cost little memory.
  for (const size_t bytes : {size_t{100004}, size_t{1} << 20, size_t{40} << 20}) {
    const size_t count = (150 << 20) / bytes;
    SlabArray array(bytes);
    std::vector<char*> items;
    for (size_t i = 0; i < count; ++i) {
      array.Reserve(i + 1);
      char* const item = items.emplace_back(array.At<char>(i));
      ASSERT_TRUE(item[0] == 0 && item[bytes - 1] == 0);
      item[0] = item[bytes - 1] = 1 + i % 100;
    }
    array.Reserve(1);
    const SlabArray::View view = array.view();
    ASSERT_LT(view.mask + 1, count);
    for (size_t i = 0; i < count; ++i) {
      const char mark = 1 + i % 100;
      ASSERT_TRUE(array.At<char>(i) == items[i] && view.At<char>(i) == items[i]);
      ASSERT_TRUE(items[i][0] == mark && items[i][bytes - 1] == mark);
    }
  }
}

// KeyIndex finds a segment's bounds from an address inside it.
TEST(SlabArrayTest, PowerOfTwoItemsAreAlignedToTheirSize) {
  const size_t bytes = 128 << 10, count = 1000;
  SlabArray array(bytes);
  array.Reserve(count);
  for (size_t i = 0; i < count; ++i) {
    ASSERT_EQ(reinterpret_cast<uintptr_t>(array.At<char>(i)) % bytes, 0);
  }
}

TEST(SlabArrayTest, ItemsOfNoBytesTakeNoSlab) {
  SlabArray array(0);
  array.Reserve(size_t{1} << 40);
  ASSERT_TRUE(array.view().slabs == nullptr);
}

}  // namespace
}  // namespace mxrec::testing
