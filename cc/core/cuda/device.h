// All that is asked of a GPU. cuda_device.cu is the real one, and emulated_device.cc a stand-in on
// the CPU; a program links one of the two.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "cc/core/base/error.h"
#include "cc/core/base/function_ref.h"
#include "cc/core/cuda/kernels.h"

namespace mxrec::gpu {

// Device memory, aligned to kPackBytes. It may be freed while work on it is queued, so it must go
// only to work that the same stream orders later. `allocate` gives null if there is no room.
struct Allocator {
  std::function<void*(int64_t bytes)> allocate;
  std::function<void(void*)> free;
};

struct Release {
  void operator()(void* memory) const { allocator->free(memory); }
  const Allocator* allocator = nullptr;
};
// Device memory that is held until this dies, which must be before its Device does.
template <class T>
using Array = std::unique_ptr<T[], Release>;

// One stream of one GPU. Work is done in the order that it is queued, by whichever thread.
class Device {
 public:
  explicit Device(Allocator allocator) : allocator_(std::move(allocator)) {}
  virtual ~Device() = default;

  template <class T>
  Array<T> Allocate(int64_t count) {
    if (count == 0) return nullptr;
    void* const memory = allocator_.allocate(count * sizeof(T));
    if (memory != nullptr) return Array<T>(static_cast<T*>(memory), {&allocator_});
    Fail(Error::Code::kResourceExhausted, "The GPU has no room for ", count * sizeof(T),
         " more bytes. No row was changed. Use a smaller batch, remove keys, or keep a table on ",
         "the host.");
  }

  template <class Kernel>
  void Launch(const Kernel& kernel) {
    if (kernel.count() > 0) Run(kernel, kernel.count());
  }

  template <class T>
  void Fill(T* to, int64_t count, uint8_t byte) {
    if (count > 0) FillBytes(to, count * sizeof(T), byte);
  }
  // `from` may be reused at once.
  template <class T>
  void Upload(T* to, const T* from, int64_t count) {
    if (count > 0) UploadBytes(to, from, count * sizeof(T));
  }
  // This and the Reads wait for all work that is queued before them.
  template <class T>
  void Download(T* to, const T* from, int64_t count) {
    if (count > 0) DownloadBytes(to, from, count * sizeof(T));
  }
  template <class T>
  std::vector<T> Read(const T* from, int64_t count) {
    std::vector<T> copy(count);
    Download(copy.data(), from, count);
    return copy;
  }
  // What `meanwhile` queues keeps the GPU busy, and is not waited for.
  template <class T>
  T ReadOne(const T* from, const FunctionRef<void()>& meanwhile = [] {}) {
    static_assert(sizeof(T) <= kMostPeekedBytes);
    T copy;
    Peek(&copy, from, sizeof(T), meanwhile);
    return copy;
  }

  // In these two, `count` is positive.
  // A stable sort by the keys' lowest `bits` bits, into arrays that overlap no other.
  virtual void Sort(const Row* keys, Row* sorted_keys, const int32_t* values,
                    int32_t* sorted_values, int32_t count, int bits) = 0;
  // Adds to each value all those before it.
  virtual void RunningSum(int32_t* values, int32_t count) = 0;

 protected:
  static constexpr int kMostPeekedBytes = 64;

 private:
  virtual void Run(const AnyKernel& kernel, int64_t count) = 0;
  virtual void FillBytes(void* to, int64_t bytes, uint8_t byte) = 0;
  virtual void UploadBytes(void* to, const void* from, int64_t bytes) = 0;
  virtual void DownloadBytes(void* to, const void* from, int64_t bytes) = 0;
  virtual void Peek(void* to, const void* from, int bytes,
                    const FunctionRef<void()>& meanwhile) = 0;

  const Allocator allocator_;
};

// `stream` is a cudaStream_t of the GPU with this number.
std::unique_ptr<Device> OpenDevice(int ordinal, void* stream, Allocator allocator);
// For a program that has no allocator of its own.
Allocator PoolAllocator(int ordinal, void* stream);

}  // namespace mxrec::gpu
