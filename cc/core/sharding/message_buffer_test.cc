#include "cc/core/sharding/message_buffer.h"

#include "cc/core/testing/test.h"

namespace mxrec::testing {
namespace {

TEST(ArraysComeBackAsWrittenAndTheGapsBetweenThemAreZeros) {
  std::vector<uint64_t> words(16, UINT64_MAX);
  uint8_t* const bytes = reinterpret_cast<uint8_t*>(words.data());
  MessageCursor<uint8_t> writer({bytes, 128});
  std::fill_n(writer.Take<uint32_t>(3), 3, 7);
  *writer.Take<int64_t>(1) = -1;
  std::fill_n(writer.TakeRows(2, /*row_bytes=*/4), 8, 1);

  MessageCursor<const uint8_t> reader({bytes, 128});
  const uint32_t* const numbers = reader.Take<const uint32_t>(2, /*width=*/2);
  CHECK_EQ(std::vector(numbers, numbers + 4), {7, 7, 7, 0});
  CHECK_EQ(*reader.Take<const int64_t>(1), -1);
  CHECK(reader.TakeRows(2, 4) == bytes + 64);
  CHECK_EQ(std::count(words.begin(), words.end(), 0), 12);
}

TEST(ACursorNeverPassesItsMessagesEnd) {
  const int64_t words[] = {1, 2, 3};
  MessageCursor<const uint8_t> cursor({reinterpret_cast<const uint8_t*>(words), 16});
  for (const int64_t count : {int64_t{3}, int64_t{-1}, int64_t{1} << 61, INT64_MAX}) {
    CHECK_FAILS(Code::kInvalidArgument, "does not fit", cursor.Take<const int64_t>(count));
    CHECK_FAILS(Code::kInvalidArgument, "does not fit", cursor.TakeRows(count, 8));
  }
  CHECK_EQ(cursor.Take<const int64_t>(2)[1], 2);
  CHECK_FAILS(Code::kInvalidArgument, "does not fit", cursor.Take<const uint8_t>(1));
}

}  // namespace
}  // namespace mxrec::testing
