// The one source of every instruction set's kernels. Each kernels_*.cc includes it once, under its
// own target. All of it has internal linkage, so the linker cannot mix the copies up.
#pragma once

#include "cc/core/base/hash.h"
#include "cc/core/kernels/dot_inl.h"
#include "cc/core/kernels/find_inl.h"
#include "cc/core/kernels/group_inl.h"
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

float Largest(const float* values, int64_t count) {
  int32_t largest = 0;
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) {
    const int32_t magnitude = __builtin_bit_cast(int32_t, values[i]) & 0x7fffffff;
    largest = magnitude > largest ? magnitude : largest;
  }
  return __builtin_bit_cast(float, largest);
}

Row LastRow(const Row* rows, int64_t count) {
  Row largest = 0;
  for (int64_t i = 0; i < count; ++i) largest = rows[i] > largest ? rows[i] : largest;
  return largest;
}

int64_t Point(const SlabArray::View memory, const Row* __restrict frames, int64_t count,
              const void** __restrict addresses) {
  uint32_t frameless = 0;
  for (int64_t i = 0; i < count; ++i) frameless += frames[i] == kNoRow;
  if (frameless == count) return std::fill_n(addresses, count, nullptr) - addresses;
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i)
    addresses[i] = memory.At<char>(frames[i] + (frames[i] == kNoRow));
  for (int64_t i = 0; i < (frameless > 0 ? count : 0); ++i) {
    addresses[i] = frames[i] == kNoRow ? nullptr : addresses[i];
  }
  return frameless;
}

template <class Index>
bool Address(const Index* indices, int64_t count, int64_t row_count, const void* matrix,
             int64_t row_bytes, Row* __restrict rows, const void** __restrict addresses) {
  uint64_t signs = 0;
  for (int64_t i = 0; i < count; ++i) {
    const uint64_t index = indices[i];
    signs |= index | (row_count - 1 - index);
    rows[i] = index;
    addresses[i] =
        reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(matrix) + index * row_bytes);
  }
  return signs >> 63 == 0;
}

template <int kVectorBytes>
constexpr Kernels MakeKernels(const char* name) {
  constexpr int kLanes = kVectorBytes / sizeof(float);
  constexpr int kGroupLanes = kLanes == 16 ? kLanes : 1;  // see lanes_inl.h
  return {name,
          kRowCache,
          {Pool<float, kVectorBytes>, Pool<double, kVectorBytes>, Pool<Half, kVectorBytes>,
           Pool<BFloat16, kVectorBytes>},
          {Merge<float>, Merge<double>},
          {Gather<float, kLanes>, Gather<Half, kLanes>, Gather<BFloat16, kLanes>},
          Select<kGroupLanes>,
          kGroupLanes,
          Group<kGroupLanes>,
          Scatter,
          Update<kLanes>,
          AddSquares<kLanes>,
          Uniform,
          Largest,
          LastRow,
          RoundTo16Bits,
          Widen<kLanes>,
          Find,
          Point,
          {Address<int32_t>, Address<int64_t>},
          DotOne<kLanes>,
          DotPanel<kLanes>};
}

}  // namespace
}  // namespace mxrec
