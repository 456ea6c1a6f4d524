#include "cc/ops/gpu/device_of.h"

#include <map>
#include <mutex>

#include "tensorflow/core/framework/allocator.h"
#include "xla/stream_executor/stream.h"

namespace mxrec {

namespace tf = ::tensorflow;

std::shared_ptr<gpu::Device> DeviceOf(tf::DeviceBase& device) {
  const auto& info = *device.tensorflow_accelerator_device_info();
  void* const stream = info.stream->platform_specific_handle().stream;
  static std::mutex mutex;
  static auto& opened = *new std::map<void*, std::weak_ptr<gpu::Device>>;
  const std::lock_guard lock(mutex);
  if (auto known = opened[stream].lock()) return known;

  // It hands memory that is freed only to work that the compute stream orders later.
  tf::Allocator* const allocator = device.GetAllocator({});
  const auto allocate = [allocator](int64_t bytes) {
    tf::AllocationAttributes attributes;
    attributes.retry_on_failure = false;  // which would wait ten seconds
    return allocator->AllocateRaw(tf::Allocator::kAllocatorAlignment, bytes, attributes);
  };
  const auto free = [allocator](void* memory) { allocator->DeallocateRaw(memory); };
  const std::shared_ptr<gpu::Device> fresh = gpu::OpenDevice(info.gpu_id, stream, {allocate, free});
  opened[stream] = fresh;
  return fresh;
}

}  // namespace mxrec
