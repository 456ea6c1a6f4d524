// Lets one test run on whichever Device it is linked with: the emulated one, or a real GPU.
#pragma once

#include <functional>
#include <vector>

#include "cc/core/cuda/scratch.h"

namespace mxrec::testing {

inline std::shared_ptr<gpu::Device> TheDevice() {
  static const std::shared_ptr<gpu::Device> device =
      gpu::OpenDevice(0, nullptr, gpu::PoolAllocator(0, nullptr));
  return device;
}

// Copies of a test's arrays in device memory. That of an empty array is null.
class OnDevice {
 public:
  // With `skew`, each lies that many elements past an aligned address.
  explicit OnDevice(int skew = 0) : skew_(skew) {}

  template <class T>
  T* In(const std::vector<T>& values) {
    if (values.empty()) return nullptr;
    T* const copy = scratch_.Allocate<T>(skew_ + values.size()) + skew_;
    TheDevice()->Upload(copy, values.data(), values.size());
    return copy;
  }
  // Finish copies it back.
  template <class T>
  T* Out(std::vector<T>& values) {
    T* const copy = In(values);
    results_.push_back([copy, &values] { values = TheDevice()->Read(copy, values.size()); });
    return copy;
  }
  void Finish() {
    for (const auto& copy_back : std::exchange(results_, {})) copy_back();
  }

 private:
  const int skew_;
  gpu::Scratch scratch_{*TheDevice()};
  std::vector<std::function<void()>> results_;
};

}  // namespace mxrec::testing
