// The one source of every instruction set's kernels. Each kernels_*.cc includes it once, under its
// own target. All of it has internal linkage, so the linker cannot mix the copies up.
#pragma once

#include "cc/core/base/hash.h"
#include "cc/core/kernels/kernels.h"
#include "cc/core/kernels/pool_inl.h"
#include "cc/core/kernels/update_inl.h"

namespace mxrec {
namespace {

// Initial values are defined by this function, so its results must never change.
void Uniform(uint64_t stream, int count, float offset, float scale, float* out) {
#pragma omp simd
  for (int i = 0; i < count; ++i) out[i] = offset + scale * (OddBitsAt(stream, i) * 0x1p-24f);
}

bool AllWithin(const float* values, int64_t count, float limit) {
  int32_t largest = 0;
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) {
    const int32_t magnitude = __builtin_bit_cast(int32_t, values[i]) & 0x7fffffff;
    largest = magnitude > largest ? magnitude : largest;
  }
  return largest <= __builtin_bit_cast(int32_t, limit);
}

void Spots(const int64_t* keys, int count, uint64_t salt, int depth, KeySpot* __restrict out) {
  for (int i = 0; i < count; ++i) {
    const auto [entry, bucket] = SpotOf(keys[i], salt, depth);
    out[i].entry = entry, out[i].bucket = bucket;
  }
}

template <int kVectorBytes>
constexpr Kernels MakeKernels(const char* name) {
  constexpr int kLanes = kVectorBytes / sizeof(float);
  return {name,
          {Pool<float, kVectorBytes>, Pool<double, kVectorBytes>, Pool<Half, kVectorBytes>,
           Pool<BFloat16, kVectorBytes>},
          {Merge<float>, Merge<double>},
          {Gather<float, kLanes>, Gather<Half, kLanes>, Gather<BFloat16, kLanes>},
          Scatter,
          Update<kLanes>,
          AddSquares<kLanes>,
          Uniform,
          AllWithin,
          Narrow,
          Widen<kLanes>,
          Spots};
}

}  // namespace
}  // namespace mxrec
