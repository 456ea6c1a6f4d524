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

// Loads kLanes values, widened to the type that they are summed in.
template <int kLanes, class T>
[[gnu::always_inline]] inline Vector<Accumulator<T>, kLanes> Load(const T* from) {
  using V = Vector<Accumulator<T>, kLanes>;
  if constexpr (std::is_floating_point_v<T>) {
    return LoadAs<V>(from);
  } else {
    using Bits = Vector<uint32_t, kLanes>;
    const Bits bits = __builtin_convertvector(LoadAs<Vector<uint16_t, kLanes>>(from), Bits);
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

}  // namespace
}  // namespace mxrec
