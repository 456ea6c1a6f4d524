#pragma once

#include <cstdint>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace mxrec {

// Returns a bit for each of 64 bytes, which must be 0 or 1.
[[gnu::always_inline]] inline uint64_t BitsOf(const uint8_t* flags) {
  uint64_t bits = 0;
#ifdef __SSE2__
  for (int i = 0; i < 64; i += 16) {
    const __m128i sixteen = _mm_loadu_si128(reinterpret_cast<const __m128i*>(flags + i));
    bits |= static_cast<uint64_t>(_mm_movemask_epi8(_mm_slli_epi64(sixteen, 7))) << i;
  }
#else
  for (int i = 0; i < 64; ++i) bits |= uint64_t{flags[i]} << i;
#endif
  return bits;
}

// Calls use(i) for each i in [begin, end) for which holds(i), in order. `use` may change whether
// that holds for i or an earlier one.
//
// New or repeated keys lie among the others where no predictor can guess, so a branch for each id
// would cost more than finding its key did. This takes one for each 64.
template <class Holds, class Use>
[[gnu::always_inline]] inline void ForEachWhere(int64_t begin, int64_t end, const Holds& holds,
                                                const Use& use) {
  for (; begin < end; begin += 64) {
    alignas(16) uint8_t flags[64];
    if (end - begin >= 64) {
      for (int i = 0; i < 64; ++i) flags[i] = holds(begin + i);
    } else {
      for (int i = 0; i < 64; ++i) flags[i] = begin + i < end && holds(begin + i);
    }
    for (uint64_t bits = BitsOf(flags); bits != 0; bits &= bits - 1) {
      use(begin + __builtin_ctzll(bits));
    }
  }
}

}  // namespace mxrec
