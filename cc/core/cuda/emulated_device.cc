#include "cc/core/cuda/emulated_device.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

namespace mxrec::gpu {
namespace {

class EmulatedDevice : public Device {
 public:
  EmulatedDevice(ThreadOrder order, Allocator allocate)
      : Device(std::move(allocate)), order_(order) {}

  void Upload(void* to, const void* from, int64_t bytes) override { std::memcpy(to, from, bytes); }
  void Download(void* to, const void* from, int64_t bytes) override {
    std::memcpy(to, from, bytes);
  }
  void Zero(void* to, int64_t bytes) override { std::memset(to, 0, bytes); }

  void Sort(const Row* keys, Row* sorted_keys, const Term* terms, Term* sorted_terms, int32_t count,
            int bits) override {
    const uint64_t mask = (uint64_t{1} << bits) - 1;
    std::vector<uint64_t> items(count);
    for (int32_t i = 0; i < count; ++i) items[i] = (keys[i] & mask) << 32 | i;
    std::sort(items.begin(), items.end());
    for (int32_t i = 0; i < count; ++i) {
      const uint32_t from = items[i];
      sorted_keys[i] = keys[from];
      sorted_terms[i] = terms[from];
    }
  }

  void RunningSum(int32_t* values, int32_t count) override {
    std::partial_sum(values, values + count, values);
  }

 private:
  void Run(const AnyKernel& any, int64_t threads) override {
    const auto run = [&](const auto& kernel) {
      for (int64_t i = 0; i < threads; ++i)
        kernel(order_ == ThreadOrder::kUp ? i : threads - 1 - i);
    };
    std::visit(run, any);
  }

  const ThreadOrder order_;
};

}  // namespace

std::unique_ptr<Device> EmulateDevice(ThreadOrder order, Allocator allocate) {
  return std::make_unique<EmulatedDevice>(order, std::move(allocate));
}

std::unique_ptr<Device> OpenDevice(void*, Allocator allocate) {
  return EmulateDevice(ThreadOrder::kDown, std::move(allocate));
}

}  // namespace mxrec::gpu
