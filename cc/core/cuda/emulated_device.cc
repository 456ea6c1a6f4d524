// A Device that runs each kernel in a loop on the CPU, to test the kernels without a GPU.
#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <numeric>

#include "cc/core/base/hash.h"
#include "cc/core/cuda/device.h"

namespace mxrec::gpu {
namespace {

class EmulatedDevice : public Device {
 public:
  using Device::Device;

  void Sort(const Row* keys, Row* sorted_keys, const int32_t* values, int32_t* sorted_values,
            int32_t count, int bits) override {
    const uint64_t mask = (uint64_t{1} << bits) - 1;
    std::vector<uint64_t> items(count);
    for (int32_t i = 0; i < count; ++i) items[i] = (keys[i] & mask) << 32 | i;
    std::sort(items.begin(), items.end());
    for (int32_t i = 0; i < count; ++i) {
      const uint32_t from = items[i];
      sorted_keys[i] = keys[from];
      sorted_values[i] = values[from];
    }
  }

  void RunningSum(int32_t* values, int32_t count) override {
    std::partial_sum(values, values + count, values);
  }

 private:
  // No two launches start at the same place and go the same way, so a result that depends on the
  // order of the threads differs when it is computed again.
  void Run(const AnyKernel& any, int64_t count) override {
    static std::atomic<uint64_t> launches{0};
    const uint64_t bits = Mix64(++launches);
    const int64_t first = (bits >> 1) % count, step = bits & 1 ? 1 : count - 1;
    const auto run = [&](const auto& kernel) {
      for (int64_t done = 0, i = first; done < count; ++done, i = (i + step) % count) {
        if constexpr (kWorksInTeams<std::decay_t<decltype(kernel)>>) {
          kernel(i, Team());
        } else {
          kernel(i);
        }
      }
    };
    const std::lock_guard lock(stream_);
    std::visit(run, any);
  }

  void FillBytes(void* to, int64_t bytes, uint8_t byte) override { std::memset(to, byte, bytes); }
  void UploadBytes(void* to, const void* from, int64_t bytes) override {
    std::memcpy(to, from, bytes);
  }
  void DownloadBytes(void* to, const void* from, int64_t bytes) override {
    const std::lock_guard lock(stream_);
    std::memcpy(to, from, bytes);
  }
  void Peek(void* to, const void* from, int bytes, const FunctionRef<void()>& meanwhile) override {
    DownloadBytes(to, from, bytes);
    meanwhile();
  }

  std::mutex stream_;
};

}  // namespace

std::unique_ptr<Device> OpenDevice(int, void*, Allocator allocator) {
  return std::make_unique<EmulatedDevice>(std::move(allocator));
}

// Each block has its exact size, for AddressSanitizer, and starts as NaNs or wild numbers.
Allocator PoolAllocator(int, void*) {
  const auto allocate = [](int64_t bytes) {
    void* const memory = std::malloc(bytes);
    return memory != nullptr ? std::memset(memory, 0xff, bytes) : nullptr;
  };
  return {allocate, std::free};
}

}  // namespace mxrec::gpu
