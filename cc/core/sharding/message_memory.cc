#include "cc/core/sharding/message_memory.h"

#include <list>
#include <mutex>

#include "cc/core/base/buffer.h"
#include "cc/core/base/slab_array.h"

namespace mxrec {
namespace {

constexpr int64_t kLeastKept = kHugePage / 2, kMostKept = 256 << 20;

struct Block {
  Block(int64_t alignment, int64_t bytes)
      : size((bytes / alignment + 1) * alignment),
        memory(static_cast<uint8_t*>(std::aligned_alloc(alignment, size))) {
    if (memory == nullptr) throw std::bad_alloc();
  }
  const int64_t size;
  const std::unique_ptr<uint8_t, Free> memory;
};

// A list of exactly one block, so that handing the block back needs no allocation.
using BlockNode = std::list<Block>;

class Spares {
 public:
  // Prefers the block that was used last, which is the likeliest to be in a cache.
  BlockNode Take(int64_t bytes) {
    BlockNode node;
    const auto fits = [&](const Block& b) {
      return b.size >= bytes && b.size / 2 <= bytes + int64_t{kHugePage};
    };
    const std::lock_guard lock(mutex_);
    if (const auto found = std::find_if(blocks_.begin(), blocks_.end(), fits);
        found != blocks_.end()) {
      bytes_ -= found->size;
      node.splice(node.begin(), blocks_, found);
    } else {
      const Block& block = node.emplace_back(kHugePage, bytes);
      AdviseHugePages(block.memory.get(), block.size);
    }
    return node;
  }

  void Return(BlockNode& node) {
    const std::lock_guard lock(mutex_);
    bytes_ += node.front().size;
    blocks_.splice(blocks_.begin(), node);
    for (; bytes_ > kMostKept; blocks_.pop_back()) bytes_ -= blocks_.back().size;
  }

 private:
  std::mutex mutex_;
  std::list<Block> blocks_;
  int64_t bytes_ = 0;
};

struct Loan {
  explicit Loan(int64_t bytes) : node(All().Take(bytes)) {}
  ~Loan() { All().Return(node); }

  // Never destroyed, as a tensor may outlive the statics.
  static Spares& All() {
    static Spares* const spares = new Spares;
    return *spares;
  }
  BlockNode node;
};

}  // namespace

std::shared_ptr<uint8_t> NewMessage(int64_t bytes) {
  if (bytes < kLeastKept) {
    const auto block = std::make_shared<Block>(kCacheLine, bytes);
    return {block, block->memory.get()};
  }
  const auto loan = std::make_shared<Loan>(bytes);
  return {loan, loan->node.front().memory.get()};
}

}  // namespace mxrec
