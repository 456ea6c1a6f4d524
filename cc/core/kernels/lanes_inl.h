// Vectors of row numbers and positions, with a bit for each lane to choose some of them. Only
// AVX-512 has these operations, so other sets take one lane at a time. See kernels_inl.h for how it
// is included.
#pragma once

#include "cc/core/kernels/vector_inl.h"

namespace mxrec {
namespace {

template <int kLanes>
struct Lanes {
  using V = Vector<uint32_t, kLanes>;
  using Mask = uint32_t;

  [[gnu::always_inline]] static V Counting(uint32_t first) {
    V v;
    for (int i = 0; i < kLanes; ++i) v[i] = i;
    return v + first;
  }
  // The lanes that lie within the `left` items that remain.
  [[gnu::always_inline]] static Mask Within(int64_t left) {
    return (1u << std::min<int64_t>(left, kLanes)) - 1;
  }
  [[gnu::always_inline]] static Mask Equal(V a, V b) {
    Mask mask = 0;
    for (int i = 0; i < kLanes; ++i) mask |= Mask{a[i] == b[i]} << i;
    return mask;
  }
  [[gnu::always_inline]] static int Count(Mask mask) {
    return kLanes == 1 ? mask : __builtin_popcount(mask);
  }
  // Writes the chosen lanes side by side. It may overwrite all of a vector's room.
  [[gnu::always_inline]] static void Compress(Mask mask, V v, uint32_t* to) {
    for (int i = 0; i < kLanes; to += mask >> i++ & 1) *to = v[i];
  }
  // Gives the chosen lanes `first` and the numbers after it.
  [[gnu::always_inline]] static V Number(Mask mask, uint32_t first) {
    V v;
    for (int i = 0; i < kLanes; first += mask >> i++ & 1) v[i] = first;
    return v;
  }
  // Every lane must have a valid place.
  [[gnu::always_inline]] static V Gather(const uint32_t* from, V places) {
    V v;
    for (int i = 0; i < kLanes; ++i) v[i] = from[places[i]];
    return v;
  }
  [[gnu::always_inline]] static void Scatter(Mask mask, V v, uint32_t* to, V places) {
    for (int i = 0; i < kLanes; ++i) {
      if (mask >> i & 1) to[places[i]] = v[i];
    }
  }
};

#ifdef MXREC_AVX512
using Wide = Lanes<16>;

template <>
[[gnu::always_inline]] inline Wide::Mask Wide::Equal(V a, V b) {
  return _mm512_cmpeq_epi32_mask(__m512i(a), __m512i(b));
}
// A Zen 4 takes many times as long to compress straight into memory.
template <>
[[gnu::always_inline]] inline void Wide::Compress(Mask mask, V v, uint32_t* to) {
  Store(to, _mm512_maskz_compress_epi32(mask, __m512i(v)));
}
template <>
[[gnu::always_inline]] inline Wide::V Wide::Number(Mask mask, uint32_t first) {
  return V(_mm512_maskz_expand_epi32(mask, __m512i(Counting(first))));
}
template <>
[[gnu::always_inline]] inline Wide::V Wide::Gather(const uint32_t* from, V places) {
  return V(_mm512_mask_i32gather_epi32(__m512i{}, -1, __m512i(places), from, sizeof *from));
}
template <>
[[gnu::always_inline]] inline void Wide::Scatter(Mask mask, V v, uint32_t* to, V places) {
  _mm512_mask_i32scatter_epi32(to, mask, __m512i(places), __m512i(v), sizeof *to);
}
#endif

}  // namespace
}  // namespace mxrec
