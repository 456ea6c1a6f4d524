// One optimizer step of N tables on one rank.
#include "cc/core/training/gradient_norm.h"
#include "cc/ops/step_inputs.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"

namespace mxrec {
namespace {

REGISTER_OP("MxrecTableStep").MXREC_TICKETS.MXREC_RATES.SetShapeFn(tf::shape_inference::NoOutputs);
REGISTER_OP("MxrecTableStepV2")
    .MXREC_TICKETS.MXREC_SCALED_RATES.SetShapeFn(tf::shape_inference::NoOutputs);

class TableStepOp : public TicketKernel {
 public:
  explicit TableStepOp(tf::OpKernelConstruction* ctx) : TicketKernel(ctx), rates_(ctx, *this) {}

 private:
  void Run(tf::OpKernelContext* ctx) override {
    std::vector<TableStep> steps = Steps(ctx);
    rates_.Read(ctx, steps);
    const auto outcomes = StepTables({steps.begin(), steps.end()}, Context(ctx), WorkersOf(ctx));
    for (int i = 0; i < count_; ++i) Report(*steps[i].ledger, outcomes[i]);
  }

  const Rates rates_;
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableStep").Device(tf::DEVICE_CPU), TableStepOp);
REGISTER_KERNEL_BUILDER(Name("MxrecTableStepV2").Device(tf::DEVICE_CPU), TableStepOp);

REGISTER_OP("MxrecTableGradientNorms").MXREC_TICKETS.MXREC_NORMS;

class GradientNormsOp : public TicketKernel {
 public:
  explicit GradientNormsOp(tf::OpKernelConstruction* ctx) : TicketKernel(ctx), norms_(ctx) {}

 private:
  void Run(tf::OpKernelContext* ctx) override {
    const std::vector<TableStep> steps = norms_.Marked(Steps(ctx));
    norms_.Write(ctx, SquaredNorms({steps.begin(), steps.end()}, Context(ctx), WorkersOf(ctx)));
  }

  const Norms norms_;
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableGradientNorms").Device(tf::DEVICE_CPU), GradientNormsOp);

// Calls CopyWithNorm for each table if `known`, and CopyWithUnknownNorm otherwise. TensorFlow runs
// every op that declares a resource input, even if nothing reads its result. The handles' type is
// therefore an attribute here, so that a graph can prune this op.
REGISTER_OP("MxrecTicketsWithNorms")
    .Input("tables: N * T")
    .Input("tickets: N * float")
    .Output("with_norms: N * float")
    .Attr("N: int >= 1")
    .Attr("T: {resource}")
    .Attr("known: bool = true")
    .SetShapeFn([](InferenceContext* c) {
      for (int i = 0; i < c->num_outputs(); ++i) c->set_output(i, c->Vector(kTicketSize));
      return absl::OkStatus();
    });

class TicketsWithNormsOp : public Kernel {
 public:
  explicit TicketsWithNormsOp(tf::OpKernelConstruction* ctx) : Kernel(ctx) {
    OP_REQUIRES_OK(ctx, ctx->GetAttr("known", &known_));
  }

 private:
  void Run(tf::OpKernelContext* ctx) override {
    const int count = ctx->num_outputs();
    for (int i = 0; i < count; ++i) {
      const tf::Tensor& ticket = ctx->input(count + i);
      RequireShape(ticket, {kTicketSize}, "The gradient of a table's anchor");
      const Ledger& ledger = ResourceAt(ctx, i).ledger;
      float* const copy = Output<float>(ctx, i, ticket.shape());
      if (known_) {
        CopyWithNorm(ledger, Data<float>(ticket), copy, WorkersOf(ctx));
      } else {
        CopyWithUnknownNorm(ledger, Data<float>(ticket), copy);
      }
    }
  }

  bool known_;
};
REGISTER_KERNEL_BUILDER(Name("MxrecTicketsWithNorms").Device(tf::DEVICE_CPU), TicketsWithNormsOp);

REGISTER_OP("MxrecTableDiscard")
    .Input("table: resource")
    .Input("ticket: float")
    .SetShapeFn(tf::shape_inference::NoOutputs);

class TableDiscardOp : public Kernel {
  using Kernel::Kernel;
  void Run(tf::OpKernelContext* ctx) override {
    RequireShape(ctx->input(1), {kTicketSize}, "The gradient of a table's anchor");
    ResourceAt(ctx, 0).ledger.Discard(Data<float>(ctx->input(1)));
  }
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableDiscard").Device(tf::DEVICE_CPU), TableDiscardOp);

}  // namespace
}  // namespace mxrec
