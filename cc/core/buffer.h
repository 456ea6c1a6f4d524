#pragma once

#include <cstddef>
#include <memory>

namespace mxrec {

// Scratch space that, unlike a vector, is not cleared before use.
template <class T>
using Buffer = std::unique_ptr<T[]>;

template <class T>
Buffer<T> Uninitialized(size_t count) {
  return Buffer<T>(new T[count]);
}

}  // namespace mxrec
