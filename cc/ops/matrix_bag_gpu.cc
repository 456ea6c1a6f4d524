// Runs the ops of matrix_bag_ops.cc on TensorFlow's GPU stream. Sums in float64 stay on the CPU.
#include <deque>

#include "cc/core/cuda/device_bags.h"
#include "cc/ops/matrix_bag_kernels.h"
#include "xla/stream_executor/stream.h"

namespace mxrec {
namespace {

// TensorFlow has made the GPU's context current by the time that a kernel runs.
class Gpu : public gpu::DeviceBags {
 public:
  explicit Gpu(tf::OpKernelContext* ctx)
      : DeviceBags(gpu::OpenDevice(StreamOf(ctx), Scratch{ctx})) {}

 private:
  static void* StreamOf(tf::OpKernelContext* ctx) {
    return ctx->op_device_context()->stream()->platform_specific_handle().stream;
  }

  // The tensors may be freed while launches are queued: TensorFlow's allocator hands their memory
  // only to work that the same stream orders after them.
  struct Scratch {
    void* operator()(int64_t bytes) {
      tf::Tensor& tensor = tensors.emplace_back();
      Check(ctx->allocate_temp(tf::DT_UINT8, {bytes}, &tensor));
      return tensor.data();
    }

    tf::OpKernelContext* ctx;
    std::deque<tf::Tensor> tensors = {};
  };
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
