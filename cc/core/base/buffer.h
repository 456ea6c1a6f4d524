#pragma once

#include <cstddef>
#include <cstdlib>
#include <memory>
#include <new>

#include "cc/core/base/prefetch.h"

namespace mxrec {

// Scratch space that, unlike a vector, is not cleared before use.
template <class T>
using Buffer = std::unique_ptr<T[]>;

template <class T>
Buffer<T> Uninitialized(size_t count) {
  return Buffer<T>(new T[count]);
}

struct Free {
  void operator()(void* memory) const { std::free(memory); }
};
// Starts at a cache line, so that rows of whole lines straddle none.
using AlignedFloats = std::unique_ptr<float[], Free>;

inline AlignedFloats UninitializedFloats(size_t count) {
  const size_t bytes = (count * sizeof(float) / kCacheLine + 1) * kCacheLine;
  void* const memory = std::aligned_alloc(kCacheLine, bytes);
  if (memory == nullptr) throw std::bad_alloc();
  return AlignedFloats(static_cast<float*>(memory));
}

}  // namespace mxrec
