// Reading many variables at once, so that a step's ops do not grow in number with its tables.
#include "cc/ops/kernel.h"
#include "tensorflow/core/framework/op.h"

namespace mxrec {
namespace {

// As that many ReadVariableOps, for float variables on the host.
REGISTER_OP("MxrecReadVariables")
    .Input("variables: N * resource")
    .Output("values: N * float")
    .Attr("N: int >= 1")
    .SetShapeFn([](InferenceContext* c) {
      for (int i = 0; i < c->num_outputs(); ++i) {
        const auto* const known = c->input_handle_shapes_and_types(i);
        c->set_output(i, known && !known->empty() ? known->front().shape : c->UnknownShape());
      }
      return absl::OkStatus();
    });

class ReadVariablesOp : public Kernel {
  using Kernel::Kernel;
  bool IsExpensive() override { return false; }

  void Run(tf::OpKernelContext* ctx) override {
    for (int i = 0; i < ctx->num_inputs(); ++i) {
      const auto variable = VariableAt(ctx, i, "A variable's handle");
      const tf::tf_shared_lock lock(*variable->mu());
      const tf::Tensor& value = *variable->tensor();
      if (value.dtype() != tf::DT_FLOAT || !value.IsInitialized()) {
        FailInvalid("Variable ", i, " holds no floats.");
      }
      if (variable->copy_on_read_mode) {  // in which writes are made in place
        std::copy_n(Data<float>(value), value.NumElements(), Output<float>(ctx, i, value.shape()));
      } else {
        ctx->set_output(i, value);
      }
    }
  }
};
REGISTER_KERNEL_BUILDER(Name("MxrecReadVariables").Device(tf::DEVICE_CPU), ReadVariablesOp);

}  // namespace
}  // namespace mxrec
