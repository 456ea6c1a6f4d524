// Memory for messages. A step fills and reads megabytes of them at random, and the next step does
// so again, so large ones lie on huge pages and are kept for reuse.
#pragma once

#include <memory>
#include <vector>

#include "cc/core/sharding/message_buffer.h"

namespace mxrec {

// Starts at a cache line. Thread-safe.
std::shared_ptr<uint8_t> NewMessage(int64_t bytes);

// Room for messages, which lasts as long as this does.
class Scratch {
 public:
  AllocateMessage allocator() {
    return [this](int, int64_t bytes) { return messages_.emplace_back(NewMessage(bytes)).get(); };
  }

 private:
  std::vector<std::shared_ptr<uint8_t>> messages_;
};

}  // namespace mxrec
