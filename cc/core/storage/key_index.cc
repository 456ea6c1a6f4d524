#include "cc/core/storage/key_index.h"

#include <algorithm>

#include "cc/core/base/buffer.h"
#include "cc/core/base/prefetch.h"
#include "cc/core/kernels/kernels.h"

namespace mxrec {
namespace {

// A segment splits at 70% full, so the index averages about half full.
constexpr double kMaxLoad = 0.7;

template <class T>
std::vector<T> EachTwice(const std::vector<T>& values) {
  std::vector<T> doubled(2 * values.size());
  for (size_t i = 0; i < doubled.size(); ++i) doubled[i] = values[i / 2];
  return doubled;
}

}  // namespace

KeyIndex::KeyIndex()
    : salt_(NewSalt()), memory_(kBuckets * sizeof(Bucket)), segments_{{0, 0}}, segment_of_{0} {
  memory_.Reserve(1);
  directory_ = {memory_.At<Bucket>(0)};
}

int64_t KeyIndex::bytes() const {
  return segments_.size() * (memory_.item_bytes() + sizeof(Segment)) +
         directory_.size() * (sizeof(Bucket*) + sizeof(uint32_t));
}

// Each loop is short, so that many of its cache misses are in flight at once. A burst's buckets are
// fetched while those of the one before are matched.
void KeyIndex::FindMany(const int64_t* keys, int64_t count, Row* rows) const {
  constexpr int kBlock = 2048, kBurst = 128, kAhead = 32;
  KeySpot spots[kBlock];
  const Bucket* homes[kBlock];
  uint16_t unsettled[kBlock];
  Bucket* const* const directory = directory_.data();
  for (; count > 0; count -= kBlock, keys += kBlock, rows += kBlock) {
    const int size = std::min<int64_t>(kBlock, count);
    PrefetchBytes(keys, size * sizeof(int64_t));
    ActiveKernels().spots(keys, size, salt_, depth_, spots);
    int left = 0;
    for (int start = -kBurst; start < size; start += kBurst) {
      for (int i = start + kBurst; i < std::min(size, start + 2 * kBurst); ++i) {
        PrefetchLine(homes[i] = directory[spots[i].entry] + spots[i].bucket);
      }
      for (int i = std::max(start, 0); i < std::min(size, start + kBurst); ++i) {
        const uint32_t found = Match(homes[i], keys[i]), passed = homes[i]->passed;
        rows[i] = found - 1;
        unsettled[left] = i;
        left += (found == 0) & (passed != 0);
      }
    }
    for (int u = -kAhead; u < left; ++u) {
      if (u + kAhead < left) PrefetchLine(Next(homes[unsettled[u + kAhead]]));
      if (u >= 0) rows[unsettled[u]] = Probe(Next(homes[unsettled[u]]), keys[unsettled[u]]);
    }
  }
}

void KeyIndex::Insert(int64_t key, Row row) {
  KeySpot spot = Spot(key);
  while (segments_[segment_of_[spot.entry]].size >= kMaxLoad * kBuckets * kSlots) {
    Split(spot.entry);
    spot = Spot(key);
  }
  Put(spot, key, row + 1);
  ++size_;
}

void KeyIndex::Put(KeySpot spot, int64_t key, uint32_t row_plus_one) {
  ++segments_[segment_of_[spot.entry]].size;
  for (Bucket* bucket = Home(spot);; ++bucket->passed, bucket = Next(bucket)) {
    uint32_t free = 0;
    for (int i = 0; i < kSlots; ++i) free |= uint32_t{bucket->rows_plus_one[i] == 0} << i;
    if (free == 0) continue;
    const int slot = __builtin_ctz(free);
    bucket->keys[slot] = key;
    bucket->rows_plus_one[slot] = row_plus_one;
    return;
  }
}

Row KeyIndex::Erase(int64_t key) {
  const KeySpot spot = Spot(key);
  const Row row = Probe(Home(spot), key);
  if (row == kNoRow) return row;
  --size_;
  --segments_[segment_of_[spot.entry]].size;
  for (Bucket* bucket = Home(spot);; --bucket->passed, bucket = Next(bucket)) {
    for (int i = 0; i < kSlots; ++i) {
      if (bucket->keys[i] != key || bucket->rows_plus_one[i] == 0) continue;
      bucket->rows_plus_one[i] = 0;
      return row;
    }
  }
}

void KeyIndex::Split(size_t entry) {
  // Everything that can fail comes before the first key moves.
  const uint32_t old_segment = segment_of_[entry], new_segment = segments_.size();
  const int depth = segments_[old_segment].depth + 1;
  const Buffer<Bucket> old = Uninitialized<Bucket>(kBuckets);
  memory_.Reserve(new_segment + 1);
  if (depth > depth_) {
    std::vector<Bucket*> directory = EachTwice(directory_);
    segment_of_ = EachTwice(segment_of_);
    directory_ = std::move(directory);
    ++depth_;
    entry *= 2;
  }
  segments_.push_back({0, depth});
  segments_[old_segment] = {0, depth};

  const size_t half = size_t{1} << (depth_ - depth);
  const size_t upper = (entry & ~(2 * half - 1)) + half;
  std::fill_n(&directory_[upper], half, memory_.At<Bucket>(new_segment));
  std::fill_n(&segment_of_[upper], half, new_segment);

  Bucket* const buckets = memory_.At<Bucket>(old_segment);
  std::copy_n(buckets, kBuckets, old.get());
  std::fill_n(buckets, kBuckets, Bucket{});
  for (uint32_t b = 0; b < kBuckets; ++b) {
    for (int i = 0; i < kSlots; ++i) {
      const int64_t key = old[b].keys[i];
      if (old[b].rows_plus_one[i] != 0) Put(Spot(key), key, old[b].rows_plus_one[i]);
    }
  }
}

}  // namespace mxrec
