#pragma once

#include <cstdint>
#include <vector>

#include "cc/core/bags/bags.h"
#include "cc/core/base/key_spot.h"
#include "cc/core/base/prefetch.h"
#include "cc/core/base/slab_array.h"
#include "cc/core/base/workers.h"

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
  // The same for distinct keys. Each segment is filled, or split, by one thread.
  void InsertMany(const int64_t* keys, const Row* rows, int64_t count, const Workers& workers);
  // Returns the key's row, or kNoRow.
  Row Erase(int64_t key);

 private:
  using Bucket = KeyBucket;
  static constexpr int kSlots = Bucket::kSlots;
  static constexpr uint32_t kBuckets = kSegmentBuckets;

  struct alignas(kCacheLine) Segment {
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

  static Row Probe(const Bucket* bucket, int64_t key) {
    for (uint32_t visited = 1;; ++visited, bucket = Next(bucket)) {
      const uint32_t found = bucket->Match(key);
      if (found != 0 || bucket->passed == 0 || visited == kBuckets) return found - 1;
    }
  }

  bool IsFull(uint32_t entry) const;
  void Put(KeySpot spot, int64_t key, uint32_t row_plus_one);
  // Puts the keys at these positions, but for those whose segment is full. It moves the positions
  // of those to the front, and returns how many they are. It allocates nothing.
  int64_t PutWhereRoom(const int64_t* keys, const Row* rows, uint32_t* positions, int64_t count);
  // Splits the segment of each of these keys, which must be distinct segments.
  void Split(const std::vector<int64_t>& keys, const Workers& workers);
  // Puts a segment's keys where the directory now says that they belong.
  void Rehash(uint32_t segment);

  const uint64_t salt_;
  SlabArray memory_;
  std::vector<Segment> segments_;
  std::vector<Bucket*> directory_;
  std::vector<uint32_t> segment_of_;  // for each directory entry
  int depth_ = 0;
  int64_t size_ = 0;
};

}  // namespace mxrec
