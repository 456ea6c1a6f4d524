// Vectors of any width, by the compiler's vector types. See kernels_inl.h for how it is included.
#pragma once

#include <cstring>

#include "cc/core/base/element_types.h"

namespace mxrec {
namespace {

template <class T, int kLanes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * kLanes)));
};
template <class T, int kLanes>
using Vector = typename VectorOf<T, kLanes>::Type;

template <class V>
[[gnu::always_inline]] inline V LoadAs(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
[[gnu::always_inline]] inline void Store(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

// AVX2 and AVX-512 (see target_inl.h) widen in one instruction. GCC makes several of the portable
// form.
template <int kLanes, class T>
[[gnu::always_inline]] inline Vector<uint32_t, kLanes> LoadBits(const T* from) {
  using Bits = Vector<uint32_t, kLanes>;
#ifdef MXREC_TARGET
  if constexpr (kLanes == 8) {
    return reinterpret_cast<Bits>(
        _mm256_cvtepu16_epi32(LoadAs<Vector<long long, kLanes / 4>>(from)));
  } else if constexpr (kLanes == 16) {
    return reinterpret_cast<Bits>(
        _mm512_maskz_cvtepu16_epi32(-1, LoadAs<Vector<long long, kLanes / 4>>(from)));
  }
#endif
  return __builtin_convertvector(LoadAs<Vector<uint16_t, kLanes>>(from), Bits);
}

// Loads kLanes values, widened to the type that they are summed in.
template <int kLanes, class T>
[[gnu::always_inline]] inline Vector<Accumulator<T>, kLanes> Load(const T* from) {
  using V = Vector<Accumulator<T>, kLanes>;
  if constexpr (std::is_floating_point_v<T>) {
    return LoadAs<V>(from);
#ifdef MXREC_TARGET
  } else if constexpr (std::is_same_v<T, Half> && kLanes == 8) {
    return _mm256_cvtph_ps(LoadAs<Vector<long long, kLanes / 4>>(from));
  } else if constexpr (std::is_same_v<T, Half> && kLanes == 16) {
    return _mm512_maskz_cvtph_ps(-1, LoadAs<Vector<long long, kLanes / 4>>(from));
#endif
  } else {
    using Bits = Vector<uint32_t, kLanes>;
    const Bits bits = LoadBits<kLanes>(from);
    if constexpr (std::is_same_v<T, BFloat16>) {
      return reinterpret_cast<V>(bits << 16);
    } else {
      // Moves the exponent from bias 15 to bias 127. No step passes through a subnormal float,
      // which TensorFlow's threads would flush to zero.
      const Bits exponent = bits & 0x7c00;
      const Bits normal = ((bits & 0x7fff) << 13) + (112u << 23);
      const V subnormal = reinterpret_cast<V>(normal + (1u << 23)) - 0x1p-14f;
      Bits magnitude = exponent == 0 ? reinterpret_cast<Bits>(subnormal) : normal;
      magnitude = exponent == 0x7c00 ? normal + (112u << 23) : magnitude;
      return reinterpret_cast<V>(magnitude | (bits & 0x8000) << 16);
    }
  }
}

// A call of memcpy would cost more than the copy of a short row. It widens, as Load does.
template <int kLanes, class T>
[[gnu::always_inline]] inline void CopyRow(const T* from, int count, float* to) {
  if constexpr (kLanes > 1) {
    if (count < kLanes) return CopyRow<kLanes / 2>(from, count, to);
  }
#pragma GCC unroll 8
  for (int i = 0; i < count - kLanes; i += kLanes) Store(to + i, Load<kLanes>(from + i));
  Store(to + count - kLanes, Load<kLanes>(from + count - kLanes));
}

}  // namespace
}  // namespace mxrec
