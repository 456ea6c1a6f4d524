// The two ways in which threads of one launch may deal with each other: teams and atomics.
#pragma once

#include <cstdint>

#include "cc/core/base/host_device.h"

namespace mxrec::gpu {

inline constexpr int kWarp = 32;

// Neighbouring threads that share one piece of work. A kernel must give the same result, to
// rounding, with a team of any size. On the CPU a team is one thread.
struct Team {
  // The fewest threads that have one part each, or else as many as a team can have.
  static int SizeFor(int64_t parts) {
    int size = 1;
    while (size < parts && size < kWarp) size *= 2;
    return size;
  }

  // Every thread of the team must make these calls, and each gets the same answer.
  template <class T>
  MXREC_HOST_DEVICE T Sum(T x) const {
#ifdef __CUDA_ARCH__
    for (int apart = size / 2; apart > 0; apart /= 2) x += __shfl_xor_sync(members, x, apart);
#endif
    return x;
  }
  MXREC_HOST_DEVICE bool Any(bool x) const {
#ifdef __CUDA_ARCH__
    x = __any_sync(members, x);
#endif
    return x;
  }

  int lane = 0, size = 1;
  uint32_t members = 1;  // a bit for each, by its place in the warp
};

// Returns what was there. It has been replaced if that is `expected`.
MXREC_HOST_DEVICE inline uint32_t CompareAndSwap(uint32_t* at, uint32_t expected, uint32_t value) {
#ifdef __CUDA_ARCH__
  return atomicCAS(at, expected, value);
#else
  const uint32_t found = *at;
  if (found == expected) *at = value;
  return found;
#endif
}

MXREC_HOST_DEVICE inline void AtomicMin(uint32_t* at, uint32_t value) {
#ifdef __CUDA_ARCH__
  atomicMin(at, value);
#else
  if (value < *at) *at = value;
#endif
}

MXREC_HOST_DEVICE inline void AtomicAdd(unsigned long long* at, uint32_t value) {
#ifdef __CUDA_ARCH__
  atomicAdd(at, value);
#else
  *at += value;
#endif
}

}  // namespace mxrec::gpu
