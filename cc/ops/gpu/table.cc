// Tables on a GPU. Only their lookups and gradients have tensors there: every other op of a table
// runs on the host, and queues its work on the GPU's stream.
#include "cc/core/cuda/device_table.h"
#include "cc/ops/gpu/device_of.h"
#include "cc/ops/lookup_kernels.h"

namespace mxrec {
namespace {

const bool registered = (make_gpu_table = [](TableOptions options, tf::DeviceBase& device) {
  return std::unique_ptr<Table>(new gpu::DeviceTable(std::move(options), DeviceOf(device)));
});

REGISTER_KERNEL_BUILDER(Name("MxrecGpuTableLookup")
                            .Device(tf::DEVICE_GPU)
                            .HostMemory("tables")
                            .HostMemory("offsets")
                            .HostMemory("times")
                            .HostMemory("anchors")
                            .HostMemory("defaults")
                            .HostMemory("places")
                            .HostMemory("replies")
                            .HostMemory("epochs")
                            .HostMemory("uses"),
                        TableLookupOp);
REGISTER_KERNEL_BUILDER(Name("MxrecGpuTablePark")
                            .Device(tf::DEVICE_GPU)
                            .HostMemory("tables")
                            .HostMemory("offsets")
                            .HostMemory("times")
                            .HostMemory("epochs")
                            .HostMemory("used")
                            .HostMemory("tickets"),
                        TableParkOp);
REGISTER_KERNEL_BUILDER(Name("MxrecNoteUse").Device(tf::DEVICE_GPU).HostMemory("uses"), NoteUseOp);

}  // namespace
}  // namespace mxrec
