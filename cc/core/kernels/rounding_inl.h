// Floats to 16 bits and back. See kernels_inl.h for how it is included.
#pragma once

#include "cc/core/kernels/kernels.h"
#include "cc/core/kernels/vector_inl.h"

namespace mxrec {
namespace {

// Each of these takes the bits of a float's magnitude, and returns those of its 16-bit value. If
// kNoisy, the 16 random bits of `noise` round it up or down so that its mean is unchanged.
// Otherwise it is rounded to the nearest value, and at a tie to the even one.

template <bool kNoisy>
[[gnu::always_inline]] inline int32_t Rounded(BFloat16, int32_t size, int32_t noise) {
  const int32_t finite = size < 0x7f800000 ? size : 0x7f800000;
  const int32_t rounded = (finite + (kNoisy ? noise : 0x7fff + (finite >> 16 & 1))) >> 16;
  return size > 0x7f800000 ? 0x7fc0 : rounded;
}

template <bool kNoisy>
[[gnu::always_inline]] inline int32_t Rounded(Half, int32_t size, int32_t noise) {
  constexpr int32_t kLeastNormal = 113 << 23, kTooLarge = 143 << 23;
  const int32_t finite = size < kTooLarge ? size : kTooLarge;
  const int32_t carry = kNoisy ? noise >> 3 : 0xfff + (finite >> 13 & 1);
  // A sum with a power of two lines a subnormal's digits up: 2^-14 leaves 13 more to round away,
  // and 1/2 leaves none, so that the addition itself rounds.
  const int32_t sum =
      __builtin_bit_cast(int32_t, __builtin_bit_cast(float, finite) + (kNoisy ? 0x1p-14f : 0.5f));
  const int32_t subnormal = kNoisy ? (sum - kLeastNormal + carry) >> 13 : sum - (126 << 23);
  const int32_t normal = (finite - (112 << 23) + carry) >> 13;
  return size > 0x7f800000 ? 0x7e00 : size < kLeastNormal ? subnormal : normal;
}

// Stored values depend on this function, so a resumed run needs its results to stay.
[[gnu::always_inline]] inline int32_t Noise(uint64_t stream, uint32_t column) {
  uint32_t x = static_cast<uint32_t>(stream) + column * 0x9e3779b9u;
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  return ((x ^ (x >> 13)) + static_cast<uint32_t>(stream >> 32)) * 0xc2b2ae35u >> 16;
}

// Returns whether every result is finite.
template <class T, bool kNoisy>
[[gnu::always_inline]] inline bool RoundAll(const float* __restrict from, int count,
                                            uint64_t stream, uint16_t* __restrict to) {
  int32_t largest = 0;
  for (int i = 0; i < count; ++i) {
    const int32_t bits = __builtin_bit_cast(int32_t, from[i]);
    const int32_t rounded = Rounded<kNoisy>(T{}, bits & 0x7fffffff, kNoisy ? Noise(stream, i) : 0);
    largest = rounded > largest ? rounded : largest;
    to[i] = rounded | (bits >> 16 & 0x8000);
  }
  return largest < (std::is_same_v<T, Half> ? 0x7c00 : 0x7f80);
}

// In the three functions that follow, `type` must be a 16-bit type.

bool RoundTo16Bits(RowType type, const float* from, int count, uint16_t* to) {
  return type == RowType::kFloat16 ? RoundAll<Half, false>(from, count, 0, to)
                                   : RoundAll<BFloat16, false>(from, count, 0, to);
}

// kDim is `count` where that is fixed at compile time, else 0.
template <int kDim>
[[gnu::noinline]] bool RoundTo16BitsAtRandom(RowType type, const float* from, int count,
                                             uint64_t stream, uint16_t* to) {
  if (kDim > 0) count = kDim;
  return type == RowType::kFloat16 ? RoundAll<Half, true>(from, count, stream, to)
                                   : RoundAll<BFloat16, true>(from, count, stream, to);
}

template <int kLanes, int kDim = 0>
[[gnu::noinline]] void Widen(RowType type, const uint16_t* from, int count, float* to) {
  if (kDim > 0) count = kDim;
  type == RowType::kFloat16 ? CopyRow<kLanes>(reinterpret_cast<const Half*>(from), count, to)
                            : CopyRow<kLanes>(reinterpret_cast<const BFloat16*>(from), count, to);
}

}  // namespace
}  // namespace mxrec
