// The only code that needs nvcc, and the only code that the tests cannot run without a GPU.
#include <cuda_runtime.h>

#include <cstring>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>
#include <mutex>
#include <stdexcept>
#include <string>

#include "cc/core/cuda/device.h"

namespace mxrec::gpu {
namespace {

constexpr int kBlock = 256;
// Allows a thread 64 registers. Left alone, nvcc 13.0 aims for 32, and to fit them waits for each
// row before it asks for the next.
constexpr int kResidentBlocks = 4;

template <class Kernel>
__global__ void __launch_bounds__(kBlock, kResidentBlocks)
    RunThreads(const __grid_constant__ Kernel kernel, const int64_t count) {
  const int64_t thread = int64_t{blockIdx.x} * kBlock + threadIdx.x;
  if (thread < count) kernel(thread);
}

template <class Kernel>
__global__ void __launch_bounds__(kBlock, kResidentBlocks)
    RunTeams(const __grid_constant__ Kernel kernel, const int64_t count, const int size_bits) {
  const int64_t item = (int64_t{blockIdx.x} * kBlock + threadIdx.x) >> size_bits;
  const int size = 1 << size_bits, lane = threadIdx.x & (size - 1);
  const uint32_t members = ~0u >> (kWarp - size) << (threadIdx.x % kWarp - lane);
  if (item < count) kernel(item, Team{lane, size, members});
}

void Check(cudaError_t error) {
  if (error == cudaSuccess) return;
  // Clears the error, or the next launch would report it as its own.
  cudaGetLastError();
  std::string message =
      std::string("mxrec's GPU kernels failed: ") + cudaGetErrorString(error) + ".";
  if (error == cudaErrorNoKernelImageForDevice) {
    message += " Name this GPU's architecture in configure.py's --cuda-architectures, and rebuild.";
  } else if (error == cudaErrorInsufficientDriver) {
    message += " Install a newer NVIDIA driver, or rebuild with an older nvcc.";
  }
  throw std::runtime_error(message);
}

// A little pinned memory, which a copy can reach without making the host wait. Pinning is slow, so
// a block that is done with goes to the next caller.
template <int kBytes>
class PinnedBlock {
 public:
  PinnedBlock() {
    const std::lock_guard lock(mutex_);
    if (spare_ == nullptr) {
      Check(cudaHostAlloc(&block_, sizeof(Block), cudaHostAllocPortable));
    } else {
      block_ = std::exchange(spare_, spare_->next);
    }
  }
  ~PinnedBlock() {
    const std::lock_guard lock(mutex_);
    block_->next = std::exchange(spare_, block_);
  }
  void* get() const { return block_->bytes; }

 private:
  struct Block {
    char bytes[kBytes];
    Block* next;
  };
  static inline std::mutex mutex_;
  static inline Block* spare_ = nullptr;
  Block* block_;
};

class CudaDevice : public Device {
 public:
  CudaDevice(int ordinal, cudaStream_t stream, Allocator allocator)
      : Device(std::move(allocator)), ordinal_(ordinal), stream_(stream) {}

  void Sort(const Row* keys, Row* sorted_keys, const int32_t* values, int32_t* sorted_values,
            int32_t count, int bits) override {
    WithScratch([&](void* scratch, size_t& bytes) {
      return cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, sorted_keys, values,
                                             sorted_values, count, 0, bits, Stream());
    });
  }

  void RunningSum(int32_t* values, int32_t count) override {
    WithScratch([&](void* scratch, size_t& bytes) {
      return cub::DeviceScan::InclusiveSum(scratch, bytes, values, values, count, Stream());
    });
  }

 private:
  // Makes its GPU this thread's current one.
  cudaStream_t Stream() const {
    Check(cudaSetDevice(ordinal_));
    return stream_;
  }

  void Run(const AnyKernel& any, int64_t count) override {
    std::visit([&](const auto& kernel) { Start(kernel, count); }, any);
    Check(cudaGetLastError());
  }

  // A grid holds 2^31 - 1 blocks: more threads than any GPU's memory holds values.
  template <class Kernel>
  void Start(const Kernel& kernel, int64_t count) const {
    const auto blocks = [](int64_t threads) -> unsigned { return (threads + kBlock - 1) / kBlock; };
    const cudaStream_t stream = Stream();
    if constexpr (kWorksInTeams<Kernel>) {
      const int bits = __builtin_ctz(kernel.team_size());
      RunTeams<<<blocks(count << bits), kBlock, 0, stream>>>(kernel, count, bits);
    } else {
      RunThreads<<<blocks(count), kBlock, 0, stream>>>(kernel, count);
    }
  }

  void FillBytes(void* to, int64_t bytes, uint8_t byte) override {
    Check(cudaMemsetAsync(to, byte, bytes, Stream()));
  }

  // CUDA takes a copy of ordinary memory before it returns, but reads pinned memory later.
  void UploadBytes(void* to, const void* from, int64_t bytes) override {
    Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, Stream()));
    cudaPointerAttributes source;
    Check(cudaPointerGetAttributes(&source, from));
    if (source.type != cudaMemoryTypeUnregistered) Check(cudaStreamSynchronize(stream_));
  }

  void DownloadBytes(void* to, const void* from, int64_t bytes) override {
    Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, Stream()));
    Check(cudaStreamSynchronize(stream_));
  }

  void Peek(void* to, const void* from, int bytes, const FunctionRef<void()>& meanwhile) override {
    const cudaStream_t stream = Stream();
    const PinnedBlock<kMostPeekedBytes> block;
    cudaEvent_t copied;
    Check(cudaEventCreateWithFlags(&copied, cudaEventDisableTiming));
    // Whatever is thrown, the block is not handed on while the copy is still to come.
    const auto finish = [](cudaEvent_t event) {
      cudaEventSynchronize(event);
      cudaEventDestroy(event);
    };
    const std::unique_ptr<CUevent_st, decltype(finish)> event(copied, finish);
    Check(cudaMemcpyAsync(block.get(), from, bytes, cudaMemcpyDeviceToHost, stream));
    Check(cudaEventRecord(copied, stream));
    meanwhile();
    Check(cudaEventSynchronize(copied));
    std::memcpy(to, block.get(), bytes);
  }

  // Given null, CUB only says how much scratch it needs. So the second call must never get null.
  template <class Call>
  void WithScratch(const Call& call) {
    size_t bytes = 0;
    Check(call(nullptr, bytes));
    Check(call(Allocate<char>(bytes + 1).get(), bytes));
  }

  const int ordinal_;
  const cudaStream_t stream_;
};

}  // namespace

std::unique_ptr<Device> OpenDevice(int ordinal, void* stream, Allocator allocator) {
  return std::make_unique<CudaDevice>(ordinal, static_cast<cudaStream_t>(stream),
                                      std::move(allocator));
}

Allocator PoolAllocator(int ordinal, void* any_stream) {
  const auto stream = static_cast<cudaStream_t>(any_stream);
  cudaMemPool_t pool;
  Check(cudaDeviceGetDefaultMemPool(&pool, ordinal));
  // Or else each wait would give what is free back to the driver.
  uint64_t kept = UINT64_MAX;
  Check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept));
  const auto allocate = [=](int64_t bytes) -> void* {
    void* memory = nullptr;
    if (cudaMallocFromPoolAsync(&memory, bytes, pool, stream) == cudaSuccess) return memory;
    if (const cudaError_t error = cudaGetLastError(); error != cudaErrorMemoryAllocation) {
      Check(error);
    }
    return nullptr;
  };
  return {allocate, [=](void* memory) { cudaFreeAsync(memory, stream); }};
}

}  // namespace mxrec::gpu
