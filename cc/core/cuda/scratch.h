#pragma once

#include <vector>

#include "cc/core/cuda/device.h"

namespace mxrec::gpu {

// The device memory of one call, all of which is held until this dies. An empty array is null.
class Scratch {
 public:
  explicit Scratch(Device& device) : device_(device) {}
  Device& device() const { return device_; }

  template <class T>
  T* Allocate(int64_t count) {
    return reinterpret_cast<T*>(
        blocks_.emplace_back(device_.Allocate<char>(count * sizeof(T))).get());
  }
  template <class T>
  T* Filled(int64_t count, uint8_t byte) {
    T* const array = Allocate<T>(count);
    device_.Fill(array, count, byte);
    return array;
  }
  // The copy of null is null.
  template <class T>
  T* Upload(const T* from, int64_t count) {
    if (from == nullptr) return nullptr;
    T* const array = Allocate<T>(count);
    device_.Upload(array, from, count);
    return array;
  }
  template <class T>
  T* Upload(const std::vector<T>& from) {
    return Upload(from.data(), from.size());
  }
  Bags Upload(const Bags& bags) {
    return bags.WithOffsetsFrom(
        [this](const int64_t* offsets, int64_t count) { return Upload(offsets, count); });
  }

 private:
  Device& device_;
  std::vector<Array<char>> blocks_;
};

}  // namespace mxrec::gpu
