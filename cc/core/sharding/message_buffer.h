// The messages that ranks exchange for their sharded tables. Moving them is someone else's job.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "cc/core/base/error.h"
#include "cc/core/base/hash.h"

namespace mxrec {

// The rank that holds a key. Checkpoints note how many ranks wrote them and rely on this to skip
// other ranks' files, so it must never change.
inline int OwnerOf(int64_t key, int ranks) {
  return (Mix64(key + 0x632be59bd9b4e019u) >> 32) * ranks >> 32;
}

// One message for each rank, end to end. Rank r's is bytes [splits[r], splits[r + 1]).
template <class Byte>
struct Mail {
  Byte* bytes = nullptr;
  std::vector<int64_t> splits = {0};

  int ranks() const { return splits.size() - 1; }
};
using Inbox = Mail<const uint8_t>;
using Outbox = Mail<uint8_t>;
// Returns that many bytes, aligned for any number.
using AllocateBytes = std::function<uint8_t*(int64_t)>;

// Every array in a message starts at a multiple of 8 bytes.
template <class T>
constexpr int64_t MailBytes(int64_t count) {
  return (count * sizeof(T) + 7) / 8 * 8;
}

// Takes the arrays of one rank's message in turn.
template <class Byte>
class Letter {
 public:
  Letter(const Mail<Byte>& mail, int rank)
      : next_(mail.bytes + mail.splits[rank]), end_(mail.bytes + mail.splits[rank + 1]) {}

  // Throws unless the message holds that much more.
  template <class T>
  T* Take(int64_t count, int64_t width = 1) {
    if (count < 0 || count > INT32_MAX || MailBytes<T>(count * width) > end_ - next_) {
      FailInvalid("A message from another rank does not fit this rank's tables. Create the same ",
                  "tables, and look them up in the same order, on every rank.");
    }
    Byte* const start = next_;
    next_ += MailBytes<T>(count * width);
    if constexpr (!std::is_const_v<Byte>) std::fill(start + count * width * sizeof(T), next_, 0);
    return reinterpret_cast<T*>(start);
  }

 private:
  Byte* next_;
  Byte* const end_;
};

// Lays out an outbox whose message for rank r takes sizes[r] bytes.
inline Outbox NewOutbox(const std::vector<int64_t>& sizes, const AllocateBytes& allocate) {
  Outbox outbox;
  for (const int64_t size : sizes) outbox.splits.push_back(outbox.splits.back() + size);
  outbox.bytes = allocate(outbox.splits.back());
  return outbox;
}

}  // namespace mxrec
