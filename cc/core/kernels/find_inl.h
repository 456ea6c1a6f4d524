// The search of a KeyIndex's home buckets. See kernels_inl.h for how it is included.
#pragma once

#include "cc/core/kernels/kernels.h"
#include "cc/core/kernels/row_prefetch_inl.h"

namespace mxrec {
namespace {

[[gnu::always_inline]] inline uint32_t Match(const KeyBucket* bucket, int64_t key) {
#ifdef MXREC_AVX512
  const uint32_t equal = _mm512_cmpeq_epi64_mask(_mm512_load_si512(bucket), _mm512_set1_epi64(key));
#elif defined(MXREC_AVX2)
  static_assert(KeyBucket::kSlots == 5);
  const __m256i four = _mm256_cmpeq_epi64(
      _mm256_load_si256(reinterpret_cast<const __m256i*>(bucket->keys)), _mm256_set1_epi64x(key));
  const uint32_t equal =
      _mm256_movemask_pd(_mm256_castsi256_pd(four)) | uint32_t{bucket->keys[4] == key} << 4;
#endif
#if defined(MXREC_AVX512) || defined(MXREC_AVX2)
  const uint32_t slots = equal & ((1 << KeyBucket::kSlots) - 1);
  const int first = __builtin_ctz(slots | 1 << (KeyBucket::kSlots - 1));
  return bucket->rows_plus_one[first] & -uint32_t{slots != 0};
#else
  return bucket->Match(key);
#endif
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
  bool further[kFindBlock + 8];
  for (int start = -kBurst; start < count; start += kBurst) {
    for (int i = start + kBurst; i < std::min(count, start + 2 * kBurst); ++i) {
      PrefetchLine<kRowCache>(homes[i] = directory[spots[i].entry] + spots[i].bucket);
    }
    // No store's address depends on a bucket, which would hold up the loads after it.
    for (int i = std::max(start, 0); i < std::min(count, start + kBurst); ++i) {
      const uint32_t found = Match(homes[i], keys[i]), passed = homes[i]->passed;
      rows[i] = found - 1;
      further[i] = (found == 0) & (passed != 0);
    }
  }
  int left = 0;
  __builtin_memset(further + count, 0, 8);
  for (int i = 0; i < count; i += 8) {
    uint64_t eight;
    __builtin_memcpy(&eight, further + i, sizeof eight);
    for (; eight != 0; eight &= eight - 1) unsettled[left++] = i + __builtin_ctzll(eight) / 8;
  }
  return left;
}

}  // namespace
}  // namespace mxrec
