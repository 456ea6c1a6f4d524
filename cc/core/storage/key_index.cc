#include "cc/core/storage/key_index.h"

#include <algorithm>

#include "cc/core/base/piles.h"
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

void KeyIndex::FindMany(const int64_t* keys, int64_t count, Row* rows) const {
  constexpr int kAhead = 32;
  const Bucket* homes[kFindBlock];
  uint16_t unsettled[kFindBlock];
  for (; count > 0; count -= kFindBlock, keys += kFindBlock, rows += kFindBlock) {
    const int size = std::min<int64_t>(kFindBlock, count);
    const int left = ActiveKernels().find(
        {keys, size, salt_, depth_, directory_.data(), rows, homes, unsettled});
    for (int u = -kAhead; u < left; ++u) {
      if (u + kAhead < left) PrefetchLine(Next(homes[unsettled[u + kAhead]]));
      if (u >= 0) rows[unsettled[u]] = Probe(Next(homes[unsettled[u]]), keys[unsettled[u]]);
    }
  }
}

bool KeyIndex::IsFull(uint32_t entry) const {
  return segments_[segment_of_[entry]].size >= static_cast<int>(kMaxLoad * kBuckets * kSlots);
}

void KeyIndex::Insert(int64_t key, Row row) {
  while (IsFull(Spot(key).entry)) Split({key}, {});
  Put(Spot(key), key, row + 1);
  ++size_;
}

// Each round puts the keys that fit, and splits the segments that the others found full.
void KeyIndex::InsertMany(const int64_t* keys, const Row* rows, int64_t count,
                          const Workers& workers) {
  const int64_t size_before = size_;
  try {
    std::vector<uint32_t> waiting;
    for (int64_t left = count; left > 0; left = waiting.size()) {
      const bool all = waiting.empty();
      const int pile_count = Piles::CountFor(left, workers);
      const auto pile_of = [&](int64_t i) -> uint32_t {
        if (pile_count == 1) return 0;
        return segment_of_[Spot(keys[all ? i : waiting[i]]).entry] % pile_count;
      };
      const Piles piles(left, pile_count, pile_of, workers);
      int64_t unplaced[Piles::kMost];
      workers.For(pile_count, [&](int64_t pile) {
        uint32_t* const positions = piles.positions(pile);
        for (int64_t i = 0; !all && i < piles.size(pile); ++i) positions[i] = waiting[positions[i]];
        unplaced[pile] = PutWhereRoom(keys, rows, positions, piles.size(pile));
      });
      waiting.clear();
      for (int pile = 0; pile < pile_count; ++pile) {
        waiting.insert(waiting.end(), piles.positions(pile),
                       piles.positions(pile) + unplaced[pile]);
      }
      std::vector<bool> seen(waiting.empty() ? 0 : segments_.size());
      std::vector<int64_t> crowded;
      for (const uint32_t i : waiting) {
        auto is_seen = seen[segment_of_[Spot(keys[i]).entry]];
        if (!is_seen) crowded.push_back(keys[i]);
        is_seen = true;
      }
      Split(crowded, workers);
    }
  } catch (...) {
    for (int64_t i = 0; i < count; ++i) Erase(keys[i]);
    size_ = size_before;
    throw;
  }
  size_ += count;
}

int64_t KeyIndex::PutWhereRoom(const int64_t* keys, const Row* rows, uint32_t* positions,
                               int64_t count) {
  constexpr int kBurst = 64;
  int64_t unplaced = 0;
  for (int64_t begin = 0; begin < count; begin += kBurst) {
    const int size = std::min<int64_t>(kBurst, count - begin);
    KeySpot spots[kBurst];
    for (int j = 0; j < size; ++j) PrefetchLine(Home(spots[j] = Spot(keys[positions[begin + j]])));
    for (int j = 0; j < size; ++j) {
      const uint32_t i = positions[begin + j];
      IsFull(spots[j].entry) ? void(positions[unplaced++] = i)
                             : Put(spots[j], keys[i], rows[i] + 1);
    }
  }
  return unplaced;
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

void KeyIndex::Split(const std::vector<int64_t>& keys, const Workers& workers) {
  // Everything that can fail comes before the first key moves.
  std::vector<uint32_t> full;
  bool deepens = false;
  for (const int64_t key : keys) {
    deepens |= segments_[full.emplace_back(segment_of_[Spot(key).entry])].depth == depth_;
  }
  const size_t needed = segments_.size() + full.size();
  memory_.Reserve(needed);
  if (needed > segments_.capacity()) segments_.reserve(2 * needed);
  if (deepens) {
    std::vector<Bucket*> directory = EachTwice(directory_);
    segment_of_ = EachTwice(segment_of_);
    directory_ = std::move(directory);
    ++depth_;
  }
  for (size_t i = 0; i < full.size(); ++i) {
    const int depth = segments_[full[i]].depth + 1;
    const size_t half = size_t{1} << (depth_ - depth);
    const size_t upper = (Spot(keys[i]).entry & ~(2 * half - 1)) + half;
    std::fill_n(&directory_[upper], half, memory_.At<Bucket>(segments_.size()));
    std::fill_n(&segment_of_[upper], half, segments_.size());
    segments_.push_back(segments_[full[i]] = {0, depth});
  }
  workers.For(full.size(), [&](int64_t i) { Rehash(full[i]); });
}

void KeyIndex::Rehash(uint32_t segment) {
  constexpr int kMostKeys = kBuckets * kSlots;
  int64_t keys[kMostKeys];
  uint32_t rows_plus_one[kMostKeys];
  Bucket* const buckets = memory_.At<Bucket>(segment);
  int count = 0;
  for (uint32_t b = 0; b < kBuckets; ++b) {
    const Bucket bucket = std::exchange(buckets[b], {});
    for (int i = 0; i < kSlots; ++i) {
      keys[count] = bucket.keys[i];
      count += (rows_plus_one[count] = bucket.rows_plus_one[i]) != 0;
    }
  }
  for (int i = 0; i < count; ++i) Put(Spot(keys[i]), keys[i], rows_plus_one[i]);
}

}  // namespace mxrec
