// All that the bag functions ask of a GPU. cuda_device.cu is the real one, and emulated_device.cc
// a stand-in on the CPU; a program links one of the two.
#pragma once

#include <functional>
#include <memory>

#include "cc/core/cuda/kernels.h"

namespace mxrec::gpu {

// Gives device memory, aligned to kPackBytes, that lasts until the work queued while the Device
// lives is done. It is never asked for 0 bytes, and throws if there is no room.
using Allocator = std::function<void*(int64_t bytes)>;

// Work is done in the order that it is queued. Only the two copies wait for it.
class Device {
 public:
  explicit Device(Allocator allocate) : allocate_(std::move(allocate)) {}
  virtual ~Device() = default;

  template <class T>
  T* Allocate(int64_t count) {
    return count == 0 ? nullptr : static_cast<T*>(allocate_(count * sizeof(T)));
  }

  template <class Kernel>
  void Launch(const Kernel& kernel) {
    if (kernel.threads() > 0) Run(kernel, kernel.threads());
  }

  // Every size and count below is positive.
  virtual void Upload(void* to, const void* from, int64_t bytes) = 0;
  virtual void Download(void* to, const void* from, int64_t bytes) = 0;
  virtual void Zero(void* to, int64_t bytes) = 0;
  // A stable sort by the keys' lowest `bits` bits, into arrays that overlap no other.
  virtual void Sort(const Row* keys, Row* sorted_keys, const Term* terms, Term* sorted_terms,
                    int32_t count, int bits) = 0;
  // Adds to each value all those before it.
  virtual void RunningSum(int32_t* values, int32_t count) = 0;

 private:
  virtual void Run(const AnyKernel& kernel, int64_t threads) = 0;

  const Allocator allocate_;
};

// `stream` is a cudaStream_t of the calling thread's current GPU.
std::unique_ptr<Device> OpenDevice(void* stream, Allocator allocate);

}  // namespace mxrec::gpu
