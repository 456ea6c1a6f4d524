// Runs the ops of matrix_bag_ops.cc on TensorFlow's GPU stream. Sums in float64 stay on the CPU.
#include "cc/core/cuda/device_bags.h"
#include "cc/ops/gpu/device_of.h"
#include "cc/ops/matrix_bag_kernels.h"

namespace mxrec {
namespace {

struct Gpu : gpu::DeviceBags {
  explicit Gpu(tf::OpKernelContext* ctx) : DeviceBags(DeviceOf(*ctx->device())) {}
};

// A variable's handle is in host memory without being named here, as every resource is. int32
// tensors are in GPU memory, as a kernel's arguments are unless it names them.
REGISTER_KERNEL_BUILDER(Name("MxrecBag")
                            .Device(tf::DEVICE_GPU)
                            .TypeConstraint<float>("A")
                            .HostMemory("offsets")
                            .HostMemory("weight_shape"),
                        BagOp<Gpu, float>);
REGISTER_KERNEL_BUILDER(Name("MxrecBagGradient")
                            .Device(tf::DEVICE_GPU)
                            .TypeConstraint<float>("A")
                            .HostMemory("offsets")
                            .HostMemory("weight_shape"),
                        BagGradientOp<Gpu, float>);
REGISTER_KERNEL_BUILDER(Name("MxrecBagWeightsGradient")
                            .Device(tf::DEVICE_GPU)
                            .TypeConstraint<float>("A")
                            .HostMemory("offsets"),
                        BagWeightsGradientOp<Gpu, float>);
REGISTER_KERNEL_BUILDER(Name("MxrecDescribeBags")
                            .Device(tf::DEVICE_GPU)
                            .HostMemory("offsets")
                            .HostMemory("weight_shape"),
                        DescribeBagsOp<Gpu>);

}  // namespace
}  // namespace mxrec
