// The messages that ranks exchange for their sharded tables. Moving them is someone else's job.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <vector>

#include "cc/core/base/error.h"

namespace mxrec {

// One message for each rank, end to end. Rank r's is bytes [splits[r], splits[r + 1]).
template <class Byte>
struct MessageBuffer {
  Byte* bytes = nullptr;
  std::vector<int64_t> splits = {0};

  int ranks() const { return splits.size() - 1; }
};
using RecvBuffer = MessageBuffer<const uint8_t>;
using SendBuffer = MessageBuffer<uint8_t>;
// Returns that many bytes, aligned for any number.
using AllocateBytes = std::function<uint8_t*(int64_t)>;

// Every array in a message starts at a multiple of 8 bytes.
template <class T>
constexpr int64_t PaddedBytes(int64_t count) {
  return (count * sizeof(T) + 7) / 8 * 8;
}

// Takes the arrays of one rank's message in turn.
template <class Byte>
class MessageCursor {
 public:
  MessageCursor(const MessageBuffer<Byte>& buffer, int rank)
      : next_(buffer.bytes + buffer.splits[rank]), end_(buffer.bytes + buffer.splits[rank + 1]) {}

  // Throws unless the message holds that much more.
  template <class T>
  T* Take(int64_t count, int64_t width = 1) {
    if (count < 0 || count > INT32_MAX || PaddedBytes<T>(count * width) > end_ - next_) {
      FailInvalid("A message from another rank does not fit this rank's tables. Create the same ",
                  "tables, and look them up in the same order, on every rank.");
    }
    Byte* const start = next_;
    next_ += PaddedBytes<T>(count * width);
    if constexpr (!std::is_const_v<Byte>) std::fill(start + count * width * sizeof(T), next_, 0);
    return reinterpret_cast<T*>(start);
  }

 private:
  Byte* next_;
  Byte* const end_;
};

// Lays out a buffer whose message for rank r takes sizes[r] bytes.
inline SendBuffer NewSendBuffer(const std::vector<int64_t>& sizes, const AllocateBytes& allocate) {
  SendBuffer buffer;
  for (const int64_t size : sizes) buffer.splits.push_back(buffer.splits.back() + size);
  buffer.bytes = allocate(buffer.splits.back());
  return buffer;
}

}  // namespace mxrec
