#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "cc/core/base/function_ref.h"
#include "cc/core/base/hash.h"

namespace mxrec {

// The keys that await admission, each with its count and the time when it was last trained.
// Not thread-safe for writers.
//
// Most keys of a stream never get further than this, so it spends probes to save memory: 20-byte
// entries at 73-87% load. It is split into segments, which grow and shrink one at a time.
class PendingKeys {
 public:
  struct [[gnu::packed]] Entry {
    int64_t key;
    int64_t time;
    uint32_t count;  // 0 in a free slot
  };
  static constexpr int kSegments = 256;

  // It is shown each entry that is about to change, or one with a count of 0 for a key that is
  // about to be added. It must not throw.
  class Watcher {
   public:
    virtual void BeforeChange(int segment, const Entry& before) = 0;

   protected:
    ~Watcher() = default;
  };
  void Watch(Watcher* watcher) { watcher_ = watcher; }

  int64_t size() const { return size_; }
  int64_t bytes() const;

  // Null if the key is absent. Valid until the next change.
  const Entry* Find(int64_t key) const;
  void Prefetch(int64_t key) const;

  // Makes room, so that putting these entries cannot fail. Throws std::bad_alloc.
  void Reserve(const std::vector<Entry>& entries);
  // Adds an entry for which there is room, or replaces one. Its count must be positive.
  void Put(const Entry& entry);
  // Returns whether the key was there.
  bool Erase(int64_t key);
  // Gives memory back too. Never throws.
  void EraseIf(const FunctionRef<bool(const Entry&)>& condition);
  // If there are more than `most`, leaves about three quarters of that. Which go depends on the
  // entries alone: the oldest, and of those the lowest counts. Never throws.
  void DropOldest(int64_t most, const FunctionRef<void(int64_t key)>& dropped);

  void SetTimes(const FunctionRef<int64_t(const Entry&)>& time_of);
  void AppendSegment(int segment, std::vector<Entry>& entries) const;

 private:
  struct Segment {
    std::vector<Entry> slots;
    int64_t size = 0;
  };

  int SegmentOf(int64_t key) const { return Mix64(key ^ salt_) % kSegments; }
  size_t Home(const Segment& segment, int64_t key) const {
    return (Mix64(key ^ salt_) >> 32) * segment.slots.size() >> 32;
  }
  // The key's slot, or else the free one where it belongs.
  size_t Probe(const Segment& segment, int64_t key) const;
  void EraseAt(Segment& segment, size_t slot);
  void Resize(Segment& segment, int64_t entries) const;

  void Announce(const Segment& segment, const Entry& before) const {
    if (watcher_ != nullptr) watcher_->BeforeChange(&segment - segments_.data(), before);
  }

  Watcher* watcher_ = nullptr;
  uint64_t salt_ = NewSalt();
  std::array<Segment, kSegments> segments_;
  int64_t size_ = 0;
};

}  // namespace mxrec
