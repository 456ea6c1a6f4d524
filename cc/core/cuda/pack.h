// A few neighbouring values of a row, which one thread moves in one access.
#pragma once

#include <cstdint>

#include "cc/core/base/element_types.h"
#include "cc/core/base/host_device.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#else
#include "cc/core/kernels/vector_inl.h"
#endif

// Only an unrolled loop lets the arrays that it indexes stay in registers.
#ifdef __CUDA_ARCH__
#define MXREC_UNROLL _Pragma("unroll")
#else
#define MXREC_UNROLL
#endif

namespace mxrec::gpu {

// The widest access of a GPU thread. Its address must be a multiple of it.
inline constexpr int kPackBytes = 16;

template <class T>
inline constexpr int kFullPack = kPackBytes / sizeof(T);

template <class T, int kLanes>
struct alignas(kLanes < kFullPack<T> ? kLanes * sizeof(T) : kPackBytes) Pack {
  static MXREC_HOST_DEVICE Pack Of(T value) {
    Pack pack;
    MXREC_UNROLL for (int l = 0; l < kLanes; ++l) pack.lanes[l] = value;
    return pack;
  }
  static MXREC_HOST_DEVICE Pack From(const T* from) { return *reinterpret_cast<const Pack*>(from); }
  MXREC_HOST_DEVICE void To(T* to) const { *reinterpret_cast<Pack*>(to) = *this; }

  MXREC_HOST_DEVICE T& operator[](int lane) { return lanes[lane]; }
  MXREC_HOST_DEVICE T operator[](int lane) const { return lanes[lane]; }
  MXREC_HOST_DEVICE void operator+=(const Pack& other) {
    MXREC_UNROLL for (int l = 0; l < kLanes; ++l) lanes[l] += other[l];
  }

  T lanes[kLanes];
};

// Whether every row of each array divides into full packs of T. Null arrays do.
template <class T, class... Values>
bool HoldsFullPacks(int dim, const Values*... arrays) {
  return dim % kFullPack<T> == 0 && (reinterpret_cast<uintptr_t>(arrays) | ...) % kPackBytes == 0;
}

// One thread's part of a [rows, dim] array, where neighbouring threads take neighbouring packs.
template <int kLanes>
struct Cell {
  static int64_t Count(int64_t rows, int dim) { return rows * (dim / kLanes); }
  MXREC_HOST_DEVICE Cell(int64_t thread, int dim)
      : row(thread / (dim / kLanes)), column((thread - row * (dim / kLanes)) * kLanes) {}

  int64_t row;
  int column;
};

#ifdef __CUDACC__
__device__ inline float Widen(float x) { return x; }
__device__ inline float Widen(Half x) { return __half2float(__ushort_as_half(x.bits)); }
__device__ inline float Widen(BFloat16 x) { return __uint_as_float(uint32_t{x.bits} << 16); }
#else
template <class T>
float Widen(T x) {
  return Load<1>(&x)[0];
}
#endif

}  // namespace mxrec::gpu
