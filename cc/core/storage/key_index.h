#pragma once

#include <cstdint>
#include <vector>

#include "cc/core/bags/bags.h"
#include "cc/core/base/key_spot.h"
#include "cc/core/base/prefetch.h"
#include "cc/core/base/slab_array.h"

namespace mxrec {

// Maps any int64 key to a row number. No key value is reserved. Not thread-safe for writers.
//
// A bucket is one cache line, so most probes miss the cache once. Buckets lie in fixed-size
// segments found through a small directory (extendible hashing). A full segment splits in two, so
// no insertion ever rehashes more than one segment.
class KeyIndex {
 public:
  KeyIndex();

  int64_t size() const { return size_; }
  int64_t bytes() const;

  // kNoRow if the key is absent.
  Row Find(int64_t key) const { return Probe(Home(Spot(key)), key); }
  // The same for many keys, with their cache misses overlapped.
  void FindMany(const int64_t* keys, int64_t count, Row* rows) const;
  void Prefetch(int64_t key) const { PrefetchLine(Home(Spot(key))); }

  // The key must be absent. Throws std::bad_alloc, and then maps the same keys as before.
  void Insert(int64_t key, Row row);
  // Returns the key's row, or kNoRow.
  Row Erase(int64_t key);

 private:
  static constexpr int kSlots = 5;
  static constexpr uint32_t kBuckets = kSegmentBuckets;

  // All zero bytes is an empty bucket.
  struct alignas(64) Bucket {
    int64_t keys[kSlots];
    uint32_t rows_plus_one[kSlots];  // 0 in a free slot
    uint32_t passed;                 // keys stored further on because this bucket was full
  };
  struct Segment {
    int32_t size;
    int32_t depth;  // how many leading bits of their entries its keys share
  };

  KeySpot Spot(int64_t key) const { return SpotOf(key, salt_, depth_); }
  Bucket* Home(KeySpot spot) const { return directory_[spot.entry] + spot.bucket; }

  // Segments are aligned to their size, so the next bucket follows from the address.
  static Bucket* Next(const Bucket* bucket) {
    constexpr uintptr_t kMask = kBuckets * sizeof(Bucket) - 1;
    const auto address = reinterpret_cast<uintptr_t>(bucket);
    return reinterpret_cast<Bucket*>((address & ~kMask) | ((address + sizeof(Bucket)) & kMask));
  }

  // The key's row plus one, or 0. A free slot may hold any key, but Put fills the first free slot,
  // so no stale copy of a key ever comes before the live one.
  static uint32_t Match(const Bucket* bucket, int64_t key) {
    uint32_t found = 0;
    for (int i = kSlots - 1; i >= 0; --i) {
      uint32_t row = bucket->rows_plus_one[i];
      asm("" : "+r"(row));  // loaded in any case, so that the choice is no branch
      found = __builtin_expect_with_probability(bucket->keys[i] == key, true, 0.5) ? row : found;
    }
    asm("" : "+r"(found));  // or the caller's test of it would bring a branch back
    return found;
  }

  static Row Probe(const Bucket* bucket, int64_t key) {
    for (uint32_t visited = 1;; ++visited, bucket = Next(bucket)) {
      const uint32_t found = Match(bucket, key);
      if (found != 0 || bucket->passed == 0 || visited == kBuckets) return found - 1;
    }
  }

  void Put(KeySpot spot, int64_t key, uint32_t row_plus_one);
  void Split(size_t entry);

  const uint64_t salt_;
  SlabArray memory_;
  std::vector<Segment> segments_;
  std::vector<Bucket*> directory_;
  std::vector<uint32_t> segment_of_;  // for each directory entry
  int depth_ = 0;
  int64_t size_ = 0;
};

}  // namespace mxrec
