// The only code that needs nvcc, and the only code that the tests cannot run without a GPU.
#include <cuda_runtime.h>

#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>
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
    RunThreads(const Kernel kernel, const int64_t threads) {
  const int64_t thread = int64_t{blockIdx.x} * kBlock + threadIdx.x;
  if (thread < threads) kernel(thread);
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

class CudaDevice : public Device {
 public:
  CudaDevice(cudaStream_t stream, Allocator allocate)
      : Device(std::move(allocate)), stream_(stream) {}

  void Upload(void* to, const void* from, int64_t bytes) override {
    Copy(to, from, bytes, cudaMemcpyHostToDevice);
  }
  void Download(void* to, const void* from, int64_t bytes) override {
    Copy(to, from, bytes, cudaMemcpyDeviceToHost);
  }
  void Zero(void* to, int64_t bytes) override { Check(cudaMemsetAsync(to, 0, bytes, stream_)); }

  void Sort(const Row* keys, Row* sorted_keys, const Term* terms, Term* sorted_terms, int32_t count,
            int bits) override {
    WithScratch([&](void* scratch, size_t& bytes) {
      return cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, sorted_keys, terms, sorted_terms,
                                             count, 0, bits, stream_);
    });
  }

  void RunningSum(int32_t* values, int32_t count) override {
    WithScratch([&](void* scratch, size_t& bytes) {
      return cub::DeviceScan::InclusiveSum(scratch, bytes, values, values, count, stream_);
    });
  }

 private:
  // A grid holds 2^31 - 1 blocks: more threads than any GPU's memory holds values.
  void Run(const AnyKernel& any, int64_t threads) override {
    const unsigned blocks = (threads + kBlock - 1) / kBlock;
    std::visit(
        [&](const auto& kernel) { RunThreads<<<blocks, kBlock, 0, stream_>>>(kernel, threads); },
        any);
    Check(cudaGetLastError());
  }

  // An upload waits too, as its source may be pinned memory that the caller is about to free.
  void Copy(void* to, const void* from, int64_t bytes, cudaMemcpyKind kind) {
    Check(cudaMemcpyAsync(to, from, bytes, kind, stream_));
    Check(cudaStreamSynchronize(stream_));
  }

  // Given null, CUB only says how much scratch it needs. So the second call must never get null.
  template <class Call>
  void WithScratch(const Call& call) {
    size_t bytes = 0;
    Check(call(nullptr, bytes));
    Check(call(Allocate<char>(bytes + 1), bytes));
  }

  const cudaStream_t stream_;
};

}  // namespace

std::unique_ptr<Device> OpenDevice(void* stream, Allocator allocate) {
  return std::make_unique<CudaDevice>(static_cast<cudaStream_t>(stream), std::move(allocate));
}

}  // namespace mxrec::gpu
