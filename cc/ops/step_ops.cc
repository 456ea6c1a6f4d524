// One optimizer step of N tables: on one rank, or in two halves with an exchange between them.
#include <cmath>

#include "cc/core/sharding/sharded_update.h"
#include "cc/ops/message_tensors.h"
#include "cc/ops/table_resource.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"

namespace mxrec {
namespace {

#define MXREC_TICKETS                       \
  Input("tables: N * resource")             \
      .Input("tickets: N * float")          \
      .Input("loss_scale: float")           \
      .Attr("N: int >= 1")                  \
      .Attr("accumulation_steps: int >= 1") \
      .Attr("dynamic_scaler: int")

// A kernel whose first inputs are those above.
class TicketKernel : public Kernel {
 public:
  explicit TicketKernel(tf::OpKernelConstruction* ctx)
      : Kernel(ctx),
        count_(Attr<int>(ctx, "N")),
        accumulation_steps_(Attr<int>(ctx, "accumulation_steps")),
        dynamic_scaler_(Attr<int64_t>(ctx, "dynamic_scaler")) {}

 protected:
  std::vector<TableStep> Steps(tf::OpKernelContext* ctx) const {
    std::vector<TableStep> steps;
    for (int i = 0; i < count_; ++i) {
      const tf::Tensor& tickets = ctx->input(count_ + i);
      RequireShape(tickets, {Ledger::kTicketSize}, "The gradient of a table's anchor");
      steps.push_back({{&TableAt(ctx, i, Access::kChange).ledger, Data<float>(tickets), 0}});
    }
    return steps;
  }

  StepContext Context(tf::OpKernelContext* ctx) const {
    const float loss_scale = Scalar<float>(ctx, 2 * count_, "The loss scale");
    if (!std::isnormal(loss_scale))
      FailInvalid("No table can divide by the loss scale ", loss_scale, ".");
    return {loss_scale, accumulation_steps_, dynamic_scaler_};
  }

  const int count_;

 private:
  const int accumulation_steps_;
  const int64_t dynamic_scaler_;
};

// The inputs of an op that takes the gradients which all ranks have sent to this one.
#define MXREC_RECEIVED \
  Input("bytes: uint8").Input("splits: int64").Input("tables: N * resource").Attr("N: int >= 1")

std::vector<TableStep> ReceivingSteps(tf::OpKernelContext* ctx, int count) {
  std::vector<TableStep> steps(count);
  for (int i = 0; i < count; ++i) steps[i].ledger = &TableAt(ctx, 2 + i).ledger;
  return steps;
}

// The last inputs of an op that updates rows. `decays` says for each table whether this step
// applies its weight decay. If it is empty, all do. The V2 ops add each table's Claim::scale, and
// the others are there for stored graphs.
#define MXREC_RATES Input("learning_rates: N * float").Attr("decays: list(bool) = []")
#define MXREC_SCALED_RATES MXREC_RATES.Input("scales: float")

class Rates {
 public:
  Rates(tf::OpKernelConstruction* ctx, const tf::OpKernel& kernel)
      : first_(InputStart(kernel, "learning_rates")),
        decays_(Attr<std::vector<bool>>(ctx, "decays")) {
    if (!decays_.empty()) decays_ = ListAttr<bool>(ctx, "decays", Attr<int>(ctx, "N"));
  }

  void Read(tf::OpKernelContext* ctx, std::vector<TableStep>& steps) const {
    const int count = steps.size(), scales = first_ + count;
    const bool scaled = scales < ctx->num_inputs();
    if (scaled) RequireShape(ctx->input(scales), {count}, "scales");
    for (int i = 0; i < count; ++i) {
      steps[i].learning_rate = Scalar<float>(ctx, first_ + i, "The learning rate");
      steps[i].decays = decays_.empty() || decays_[i];
      if (scaled) steps[i].scale = Data<float>(ctx->input(scales))[i];
    }
  }

 private:
  const int first_;
  std::vector<bool> decays_;
};

// The output of an op that gives Ledger::SquaredNorms.
#define MXREC_NORMS                                                                           \
  Output("squares: double").Attr("measured: list(bool)").SetShapeFn([](InferenceContext* c) { \
    c->set_output(0, c->UnknownShapeOfRank(1));                                               \
    return absl::OkStatus();                                                                  \
  })

class Norms {
 public:
  explicit Norms(tf::OpKernelConstruction* ctx)
      : measured_(ListAttr<bool>(ctx, "measured", Attr<int>(ctx, "N"))) {}

  int count() const { return measured_.size(); }
  std::vector<TableStep> Marked(std::vector<TableStep> steps) const {
    for (int i = 0; i < count(); ++i) steps[i].measured = measured_[i];
    return steps;
  }
  void Write(tf::OpKernelContext* ctx, const std::vector<double>& squares) const {
    std::copy(squares.begin(), squares.end(), Output<double>(ctx, 0, {count()}));
  }

 private:
  const std::vector<bool> measured_;
};

void Report(const Ledger& ledger, StepOutcome outcome) {
  if (!IsSkipped(outcome)) return;
  const int64_t skipped = ledger.skipped_steps();
  if ((skipped & (skipped - 1)) != 0) return;  // not the 1st, 2nd, 4th, 8th...
  const std::string table = "Table '" + ledger.table().name() + "' skipped a step ";
  if (outcome == StepOutcome::kNotFinite) {
    LOG(WARNING) << table << "whose gradient is not finite (" << skipped << " so far).";
  } else {
    LOG(WARNING) << table << "for the rows whose update is not finite (" << skipped
                 << " so far). Clip the gradient, and check its optimizer's rate and epsilon.";
  }
}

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
    const auto outcomes =
        Ledger::RedeemAll({steps.begin(), steps.end()}, Context(ctx), WorkersOf(ctx));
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
    norms_.Write(ctx,
                 Ledger::SquaredNorms({steps.begin(), steps.end()}, Context(ctx), WorkersOf(ctx)));
  }

  const Norms norms_;
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableGradientNorms").Device(tf::DEVICE_CPU), GradientNormsOp);

REGISTER_OP("MxrecTableSendGradients")
    .MXREC_TICKETS.Output("bytes: uint8")
    .Output("splits: int64")
    .Attr("replicated: list(bool)")
    .Attr("ranks: int >= 1")
    .SetShapeFn(MessageShapes);

class SendGradientsOp : public TicketKernel {
 public:
  explicit SendGradientsOp(tf::OpKernelConstruction* ctx)
      : TicketKernel(ctx),
        replicated_(ListAttr<bool>(ctx, "replicated", count_)),
        ranks_(Attr<int>(ctx, "ranks")) {}

 private:
  void Run(tf::OpKernelContext* ctx) override {
    std::vector<TableStep> steps = Steps(ctx);
    for (int i = 0; i < count_; ++i) steps[i].replicated = replicated_[i];
    WriteMessages(ctx, [&](const AllocateBytes& allocate) {
      return SendGradients(steps, Context(ctx), ranks_, allocate, WorkersOf(ctx));
    });
  }

  const std::vector<bool> replicated_;
  const int ranks_;
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableSendGradients").Device(tf::DEVICE_CPU), SendGradientsOp);

REGISTER_OP("MxrecTableApplyGradients")
    .MXREC_RECEIVED.MXREC_RATES.SetShapeFn(tf::shape_inference::NoOutputs);
REGISTER_OP("MxrecTableApplyGradientsV2")
    .MXREC_RECEIVED.MXREC_SCALED_RATES.SetShapeFn(tf::shape_inference::NoOutputs);

class ApplyGradientsOp : public Kernel {
 public:
  explicit ApplyGradientsOp(tf::OpKernelConstruction* ctx)
      : Kernel(ctx), count_(Attr<int>(ctx, "N")), rates_(ctx, *this) {}

 private:
  void Run(tf::OpKernelContext* ctx) override {
    std::vector<TableStep> steps = ReceivingSteps(ctx, count_);
    rates_.Read(ctx, steps);
    const auto outcomes = ApplyGradients(steps, ReadMessages(ctx, 0), WorkersOf(ctx));
    for (size_t i = 0; i < steps.size(); ++i) Report(*steps[i].ledger, outcomes[i]);
  }

  const int count_;
  const Rates rates_;
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableApplyGradients").Device(tf::DEVICE_CPU), ApplyGradientsOp);
REGISTER_KERNEL_BUILDER(Name("MxrecTableApplyGradientsV2").Device(tf::DEVICE_CPU),
                        ApplyGradientsOp);

REGISTER_OP("MxrecTableReceivedNorms").MXREC_RECEIVED.MXREC_NORMS;

class ReceivedNormsOp : public Kernel {
 public:
  explicit ReceivedNormsOp(tf::OpKernelConstruction* ctx) : Kernel(ctx), norms_(ctx) {}

 private:
  void Run(tf::OpKernelContext* ctx) override {
    const std::vector<TableStep> steps = norms_.Marked(ReceivingSteps(ctx, norms_.count()));
    norms_.Write(ctx, SquaredNorms(steps, ReadMessages(ctx, 0), WorkersOf(ctx)));
  }

  const Norms norms_;
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableReceivedNorms").Device(tf::DEVICE_CPU), ReceivedNormsOp);

}  // namespace
}  // namespace mxrec
