// The messages that ranks exchange for their sharded tables. A Transport moves them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <vector>

#include "cc/core/base/error.h"

namespace mxrec {

template <class Byte>
struct Message {
  Byte* bytes = nullptr;
  int64_t size = 0;
};

// One message for each rank. They need not lie together, so a rank's own is never copied.
template <class Byte>
using MessageBuffer = std::vector<Message<Byte>>;
using RecvBuffer = MessageBuffer<const uint8_t>;
using SendBuffer = MessageBuffer<uint8_t>;
// Returns room for rank r's message of that many bytes, aligned for any number.
using AllocateMessage = std::function<uint8_t*(int rank, int64_t bytes)>;

inline SendBuffer AllocateForEachRank(const std::vector<int64_t>& sizes,
                                      const AllocateMessage& allocate) {
  SendBuffer buffer;
  for (const int64_t size : sizes) buffer.push_back({allocate(buffer.size(), size), size});
  return buffer;
}

// Every array in a message starts at a multiple of 8 bytes.
template <class T>
constexpr int64_t PaddedBytes(int64_t count) {
  return (count * sizeof(T) + 7) / 8 * 8;
}

// Rows start and end at a cache line.
constexpr int64_t WholeLines(int64_t bytes) { return (bytes + 63) / 64 * 64; }

// Takes the arrays of one message in turn.
template <class Byte>
class MessageCursor {
 public:
  explicit MessageCursor(Message<Byte> message) : message_(message) {}

  // Throws unless the message holds that much more.
  template <class T>
  T* Take(int64_t count, int64_t width = 1) {
    if (count < 0 || count > INT32_MAX) FailMisfit();
    return reinterpret_cast<T*>(Pass(count * width * sizeof(T), PaddedBytes<T>(count * width)));
  }

  Byte* TakeRows(int64_t count, int64_t row_bytes) {
    if (count < 0 || count > INT32_MAX) FailMisfit();
    Pass(0, WholeLines(taken_) - taken_);
    return Pass(count * row_bytes, WholeLines(count * row_bytes));
  }

  [[noreturn]] static void FailMisfit() {
    FailInvalid("A message from another rank does not fit this rank's tables. Create the same ",
                "tables, and look them up in the same order, on every rank.");
  }

 private:
  Byte* Pass(int64_t used, int64_t bytes) {
    if (bytes > message_.size - taken_) FailMisfit();
    Byte* const start = message_.bytes + taken_;
    taken_ += bytes;
    if constexpr (!std::is_const_v<Byte>) std::fill(start + used, start + bytes, 0);
    return start;
  }

  const Message<Byte> message_;
  int64_t taken_ = 0;
};

// Returns the size of a row in a message. A `half_width` row is rounded to the nearest bfloat16.
constexpr int64_t WireBytes(int dim, bool half_width) { return dim * (half_width ? 2 : 4); }

}  // namespace mxrec
