#include "cc/core/sharding/message_buffer.h"

#include "cc/core/testing/checks.h"

namespace mxrec::testing {
namespace {

TEST(MessageBufferTest, ArraysComeBackAsWrittenAndTheGapsBetweenThemAreZeros) {
  std::vector<uint64_t> words(16, UINT64_MAX);
  uint8_t* const bytes = reinterpret_cast<uint8_t*>(words.data());
  MessageCursor<uint8_t> writer({bytes, 128});
  std::fill_n(writer.Take<uint32_t>(3), 3, 7);
  *writer.Take<int64_t>(1) = -1;
  std::fill_n(writer.TakeRows(2, /*row_bytes=*/4), 8, 1);

  MessageCursor<const uint8_t> reader({bytes, 128});
  const uint32_t* const numbers = reader.Take<const uint32_t>(2, /*width=*/2);
  ASSERT_EQ(Ints(numbers, numbers + 4), Ints({7, 7, 7, 0}));
  ASSERT_EQ(*reader.Take<const int64_t>(1), -1);
  ASSERT_TRUE(reader.TakeRows(2, 4) == bytes + 64);
  ASSERT_EQ(std::count(words.begin(), words.end(), 0), 12);
}

TEST(MessageBufferTest, ACursorNeverPassesItsMessagesEnd) {
  const int64_t words[] = {1, 2, 3};
  MessageCursor<const uint8_t> cursor({reinterpret_cast<const uint8_t*>(words), 16});
  for (const int64_t count : {int64_t{3}, int64_t{-1}, int64_t{1} << 61, INT64_MAX}) {
    ASSERT_ERROR(Code::kInvalidArgument, "does not fit", cursor.Take<const int64_t>(count));
    ASSERT_ERROR(Code::kInvalidArgument, "does not fit", cursor.TakeRows(count, 8));
  }
  ASSERT_EQ(cursor.Take<const int64_t>(2)[1], 2);
  ASSERT_ERROR(Code::kInvalidArgument, "does not fit", cursor.Take<const uint8_t>(1));
}

}  // namespace
}  // namespace mxrec::testing
