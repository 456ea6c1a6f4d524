// Takes a lookup's string ids along with its gradient, so that a step can keep them.
#include "cc/ops/string_tensors.h"
#include "cc/ops/table_resource.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"

namespace mxrec {
namespace {

// Returns the anchor's value unchanged, on its way to a lookup. The next op is its gradient.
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

// Attaches the strings to the pending gradient that the ticket stands for, and returns the ticket.
REGISTER_OP("MxrecTableParkStrings")
    .Input("ticket: float")
    .Input("table: resource")
    .Input("strings: string")
    .Output("out: float")
    .SetShapeFn(tf::shape_inference::UnchangedShape);

class RecordStringsOp : public Kernel {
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
REGISTER_KERNEL_BUILDER(Name("MxrecTableParkStrings").Device(tf::DEVICE_CPU), RecordStringsOp);

}  // namespace
}  // namespace mxrec
