#include "cc/core/bags/bags.h"

#include "cc/core/testing/batch.h"
#include "cc/core/testing/checks.h"

namespace mxrec::testing {
namespace {

constexpr bool kWithLast = true, kWithoutLast = false;

std::vector<int64_t> Starts(const Bags& bags) {
  std::vector<int64_t> starts;
  for (int64_t bag = 0; bag <= bags.count(); ++bag) starts.push_back(bags.Start(bag));
  return starts;
}

std::vector<int64_t> Starts(const std::vector<int64_t>& offsets, int64_t ids, bool include_last) {
  return Starts(Bags::FromOffsets(offsets.data(), offsets.size(), ids, include_last));
}

TEST(BagsTest, TheLastBagEndsWithTheIds) {
  ASSERT_EQ(Starts({0, 0, 2}, 5, kWithoutLast), Ints({0, 0, 2, 5}));
  ASSERT_EQ(Starts({0, 2, 2}, 2, kWithoutLast), Ints({0, 2, 2, 2}));
}

TEST(BagsTest, AnIncludedLastOffsetStartsNoBag) {
  ASSERT_EQ(Starts({0, 3, 5}, 5, kWithLast), Ints({0, 3, 5}));
}

TEST(BagsTest, NoIdsNeedNoBags) {
  ASSERT_EQ(Starts({}, 0, kWithoutLast), Ints({0}));
  ASSERT_EQ(Starts({0}, 0, kWithLast), Ints({0}));
}

TEST(BagsTest, BagsOfOneWidthAreEvenlySpaced) {
  ASSERT_EQ(Starts(Bags::OfWidth(3, 4)), Ints({0, 4, 8, 12}));
  ASSERT_EQ(Starts(Bags::OfWidth(2, 0)), Ints({0, 0, 0}));
  ASSERT_EQ(Bags::OfWidth(3, 4).ids(), 12);
}

TEST(BagsTest, ABadOffsetIsNamed) {
  constexpr Code kBad = Code::kInvalidArgument;
  ASSERT_ERROR(kBad, "offsets[0] is 1", Starts({1, 2}, 5, kWithoutLast));
  ASSERT_ERROR(kBad, "offsets[0] is -1", Starts({-1, 2}, 5, kWithoutLast));
  ASSERT_ERROR(kBad, "offsets[2] is 0 after 3", Starts({0, 3, 0}, 5, kWithLast));
  ASSERT_ERROR(kBad, "offsets[1] is 6", Starts({0, 6}, 5, kWithoutLast));
  ASSERT_ERROR(kBad, "offsets[1] is 2", Starts({0, 2, 0}, 0, kWithoutLast));
  ASSERT_ERROR(kBad, "offsets[1] is 4294967297", Starts({0, 4294967297}, 5, kWithoutLast));
}

TEST(BagsTest, IdsInNoBagAreAnError) {
  constexpr Code kBad = Code::kInvalidArgument;
  ASSERT_ERROR(kBad, "ends with 4", Starts({0, 3, 4}, 5, kWithLast));
  ASSERT_ERROR(kBad, "6 indices are in no bag", Starts({}, 6, kWithoutLast));
  ASSERT_ERROR(kBad, "offsets is empty", Starts({}, 0, kWithLast));
}

TEST(BagsTest, PositionsMustFitIn32Bits) {
  ASSERT_EQ(Bags::OfWidth(1, kMaxIds).ids(), kMaxIds);
  ASSERT_ERROR(Code::kInvalidArgument, "smaller batch", Bags::OfWidth(1 << 16, 1 << 15));
  ASSERT_ERROR(Code::kInvalidArgument, "smaller batch", Bags::OfWidth(kMaxIds + 1, 0));
  ASSERT_ERROR(Code::kInvalidArgument, "smaller batch", Starts({0}, kMaxIds + 1, kWithoutLast));
}

void CheckParts(const Bags& bags) {
  for (const int64_t grain : {1, 2, 7, 64, 100000}) {
    int64_t next = 0;
    for (int64_t i = 0; i < bags.Parts(grain); ++i) {
      const auto [first, end] = bags.Part(i, grain);
      ASSERT_EQ(first, next);
      ASSERT_TRUE(first <= end && end - first <= grain);
      // Only a part's last bag may take it past the grain.
      ASSERT_TRUE(first == end || bags.Start(end - 1) - bags.Start(first) <= grain);
      next = end;
    }
    ASSERT_EQ(next, bags.count());
  }
}

TEST(BagsTest, PartsHoldEveryBagOnceAndAboutAGrainOfWork) {
  Random random(1);
  for (const Batch& batch : EveryKindOfBatch(random, 100, 10)) CheckParts(batch.View());
  for (const int64_t width : {0, 1, 5, 300}) CheckParts(Bags::OfWidth(50, width));
  CheckParts(Bags());
}

}  // namespace
}  // namespace mxrec::testing
