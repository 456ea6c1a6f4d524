// The search of a KeyIndex's home buckets. See kernels_inl.h for how it is included.
#pragma once

#include "cc/core/kernels/kernels.h"
#include "cc/core/kernels/row_prefetch_inl.h"
#include "cc/core/kernels/vector_inl.h"

namespace mxrec {
namespace {

// The first slot that has the key, or kSlots if there is none.
[[gnu::always_inline]] inline uint32_t SlotOf(const KeyBucket* bucket, int64_t key) {
  constexpr int kSlots = KeyBucket::kSlots;
#ifdef MXREC_AVX512
  const uint32_t equal = _mm512_cmpeq_epi64_mask(_mm512_load_si512(bucket), _mm512_set1_epi64(key));
#elif defined(MXREC_AVX2)
  static_assert(kSlots == 5);
  const __m256i four = _mm256_cmpeq_epi64(
      _mm256_load_si256(reinterpret_cast<const __m256i*>(bucket->keys)), _mm256_set1_epi64x(key));
  const uint32_t equal =
      _mm256_movemask_pd(_mm256_castsi256_pd(four)) | uint32_t{bucket->keys[4] == key} << 4;
#else
  uint32_t equal = 0;
  for (int i = kSlots - 1; i >= 0; --i) equal = 2 * equal + (bucket->keys[i] == key);
#endif
  return __builtin_ctz(equal | 1 << kSlots);
}

// Each loop is short, so that many of its cache misses are in flight at once. A burst's buckets are
// fetched while those of the one before are matched.
int Find(const FindJob& given) {
  constexpr int kBurst = 128;
  const auto [keys, count, salt, depth, directory, rows, homes, unsettled] = given;
  KeySpot spots[kFindBlock];
  PrefetchBytes(keys, count * sizeof(int64_t));
  for (int i = 0; i < count; ++i) {
    const auto [entry, bucket] = SpotOf(keys[i], salt, depth);
    spots[i].entry = entry, spots[i].bucket = bucket;
  }
  // The word after a bucket's rows is its count of keys that passed, which is what a miss needs.
  static_assert(offsetof(KeyBucket, passed) == sizeof(KeyBucket) - sizeof(uint32_t));
  constexpr size_t kFirstRow = offsetof(KeyBucket, rows_plus_one);
  uint32_t slots[kFindBlock];
  for (int start = -kBurst; start < count; start += kBurst) {
#pragma GCC unroll 4
    for (int64_t i = start + kBurst; i < std::min(count, start + 2 * kBurst); ++i) {
      PrefetchLine<kRowCache>(homes[i] = directory[spots[i].entry] + spots[i].bucket);
    }
    // No store's address depends on a bucket, which would hold up the loads after it.
#pragma GCC unroll 4
    for (int64_t i = std::max(start, 0); i < std::min(count, start + kBurst); ++i) {
      const auto* const home = reinterpret_cast<const char*>(homes[i]);
      const size_t slot = slots[i] = SlotOf(homes[i], keys[i]);
      rows[i] = LoadAs<uint32_t>(home + kFirstRow + slot * sizeof(uint32_t));
    }
  }
  // A free slot may have the key too, and then says nothing of where it is.
  int left = 0;
  ForEachWhere(
      0, count, [&](int64_t i) { return (slots[i] == KeyBucket::kSlots) == (given.rows[i] != 0); },
      [&](int64_t i) { given.unsettled[left++] = i; });
  for (int i = 0; i < count; ++i) rows[i] = slots[i] == KeyBucket::kSlots ? kNoRow : rows[i] - 1;
  return left;
}

}  // namespace
}  // namespace mxrec
