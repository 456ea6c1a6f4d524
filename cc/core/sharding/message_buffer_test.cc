#include "cc/core/sharding/message_buffer.h"

#include "cc/core/testing/test.h"

namespace mxrec::testing {
namespace {

TEST(ArraysComeBackAsWrittenAndTheGapsBetweenThemAreZeros) {
  std::vector<uint64_t> words;
  const SendBuffer sent = NewSendBuffer({PaddedBytes<uint32_t>(3) + 8, 0, 8}, [&](int64_t bytes) {
    words.assign(bytes / 8, UINT64_MAX);
    return reinterpret_cast<uint8_t*>(words.data());
  });
  CHECK_EQ(sent.splits, {0, 24, 24, 32});
  MessageCursor first(sent, 0), last(sent, 2);
  std::fill_n(first.Take<uint32_t>(3), 3, 7);
  *first.Take<int64_t>(1) = -1;
  *last.Take<uint32_t>(1) = 9;

  const RecvBuffer received{sent.bytes, sent.splits};
  MessageCursor cursor(received, 0);
  const uint32_t* const numbers = cursor.Take<const uint32_t>(2, /*width=*/2);
  CHECK_EQ(std::vector(numbers, numbers + 4), {7, 7, 7, 0});
  CHECK_EQ(*cursor.Take<const int64_t>(1), -1);
  CHECK_EQ(MessageCursor(received, 2).Take<const uint32_t>(2)[0], 9);
}

TEST(ACursorNeverReachesTheNextRanksMessage) {
  const int64_t words[] = {1, 2, 3};
  const RecvBuffer received{reinterpret_cast<const uint8_t*>(words), {0, 16, 24}};
  MessageCursor cursor(received, 0);
  for (const int64_t count : {int64_t{3}, int64_t{-1}, int64_t{1} << 61, INT64_MAX}) {
    CHECK_FAILS(Code::kInvalidArgument, "does not fit", cursor.Take<const int64_t>(count));
  }
  CHECK_EQ(cursor.Take<const int64_t>(2)[1], 2);
  CHECK_FAILS(Code::kInvalidArgument, "does not fit", cursor.Take<const uint8_t>(1));
}

}  // namespace
}  // namespace mxrec::testing
