// Takes a lookup's string ids along with its gradient, so that a step can keep them.
#include "cc/ops/string_tensors.h"
#include "cc/ops/table_resource.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"

namespace mxrec {
namespace {

// Passes on the anchor's value that a lookup takes. Its gradient is the next op.
REGISTER_OP("MxrecNoteStrings")
    .Input("anchor: float")
    .Input("table: resource")
    .Input("strings: string")
    .Output("out: float")
    .SetShapeFn(tf::shape_inference::UnchangedShape);

class NoteStringsOp : public Kernel {
  using Kernel::Kernel;
  bool IsExpensive() override { return false; }
  void Run(tf::OpKernelContext* ctx) override { ctx->set_output(0, ctx->input(0)); }
};
REGISTER_KERNEL_BUILDER(Name("MxrecNoteStrings").Device(tf::DEVICE_CPU), NoteStringsOp);

// Passes on the lookup's ticket, once the gradient that it stands for has the strings.
REGISTER_OP("MxrecTableParkStrings")
    .Input("ticket: float")
    .Input("table: resource")
    .Input("strings: string")
    .Output("out: float")
    .SetShapeFn(tf::shape_inference::UnchangedShape);

class ParkStringsOp : public Kernel {
  using Kernel::Kernel;
  void Run(tf::OpKernelContext* ctx) override {
    struct Owner {
      tf::Tensor tensor;
      std::vector<std::string_view> views;
    };
    TableResource& resource = TableAt(ctx, 1);
    const tf::Tensor &ticket = ctx->input(0), &strings = ctx->input(2);
    RequireShape(ticket, {kTicketSize}, "The gradient of a table's anchor");
    const auto owner = std::make_shared<Owner>(Owner{strings, StringsFor(resource.table, strings)});
    const int64_t bytes = strings.TotalBytes() + owner->views.size() * sizeof(std::string_view);
    resource.ledger.AddStrings(Data<float>(ticket), owner->views, owner, bytes);
    ctx->set_output(0, ticket);
  }
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableParkStrings").Device(tf::DEVICE_CPU), ParkStringsOp);

}  // namespace
}  // namespace mxrec
