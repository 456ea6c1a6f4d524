// For tests: lets any of TensorFlow's CPU devices stand for a table's GPU.
#include "cc/core/cuda/device_table.h"
#include "cc/ops/table_resource.h"

namespace mxrec {
namespace {

const bool registered = (make_gpu_table = [](TableOptions options, tf::DeviceBase&) {
  static const std::shared_ptr<gpu::Device> device =
      gpu::OpenDevice(0, nullptr, gpu::PoolAllocator(0, nullptr));
  return std::unique_ptr<Table>(new gpu::DeviceTable(std::move(options), device));
});

}  // namespace
}  // namespace mxrec
