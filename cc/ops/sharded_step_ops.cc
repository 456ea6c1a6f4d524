// One optimizer step of N tables on many ranks. See cc/core/sharding/sharded_update.h.
#include "cc/ops/job_transport.h"
#include "cc/ops/message_tensors.h"
#include "cc/ops/step_inputs.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"

namespace mxrec {
namespace {

std::string NamesOf(const std::vector<TableStep>& steps) {
  std::vector<const Table*> tables;
  for (const TableStep& step : steps) tables.push_back(&step.ledger->table());
  return mxrec::NamesOf(tables);
}

// Sends each gradient to its row's owner, and returns what each rank has sent here. While the
// messages travel, it sums `dense` over all ranks, unless that is empty.
REGISTER_OP("MxrecTableExchangeGradients")
    .MXREC_TICKETS.Input("dense: T")
    .Output("messages: ranks * uint8")
    .Output("dense_sum: T")
    .Attr("T: {float, double}")
    .Attr("replicated: list(bool)")
    .Attr("narrow: list(bool)")
    .Attr("ranks: int >= 1")
    .SetShapeFn(MessageShapes);

class ExchangeGradientsOp : public TicketKernel {
 public:
  explicit ExchangeGradientsOp(tf::OpKernelConstruction* ctx)
      : TicketKernel(ctx),
        replicated_(ListAttr<bool>(ctx, "replicated", count_)),
        half_width_(ListAttr<bool>(ctx, "narrow", count_)) {}

 private:
  void Run(tf::OpKernelContext* ctx) override {
    JobTransport job;
    if (num_outputs() != job.ranks() + 1) FailInvalid("The job has ", job.ranks(), " ranks.");
    std::vector<TableStep> steps = Steps(ctx);
    for (int i = 0; i < count_; ++i) {
      steps[i].replicated = replicated_[i];
      steps[i].half_width = half_width_[i];
    }
    const tf::Tensor& dense = ctx->input(ctx->num_inputs() - 1);
    void* const dense_sum = AllocateOutput(ctx, job.ranks(), {dense.NumElements()});

    Scratch scratch;
    const AllocateMessage as_output = [ctx](int rank, int64_t bytes) {
      return MessageOutput(ctx, rank, bytes);
    };
    const AllocateMessage own_as_output = [&](int rank, int64_t bytes) {
      return (rank == job.rank() ? as_output : scratch.allocator())(rank, bytes);
    };
    const SendBuffer outgoing =
        SendGradients(steps, Context(ctx), job.ranks(), own_as_output, WorkersOf(ctx));
    AllToAll(job, "gradients: " + NamesOf(steps), outgoing, as_output, [&] {
      if (dense.NumElements() == 0) return;
      job.Sum(dense.data(), dense_sum, dense.NumElements(), tf::DataTypeSize(dense.dtype()));
    });
  }

  const std::vector<bool> replicated_, half_width_;
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableExchangeGradients").Device(tf::DEVICE_CPU),
                        ExchangeGradientsOp);

#define MXREC_RECEIVED               \
  Input("messages: ranks * uint8")   \
      .Input("tables: N * resource") \
      .Attr("ranks: int >= 1")       \
      .Attr("N: int >= 1")

// A kernel whose first inputs are those above. It fails on every rank or on none.
class ReceivedKernel : public Kernel {
 public:
  explicit ReceivedKernel(tf::OpKernelConstruction* ctx)
      : Kernel(ctx), ranks_(Attr<int>(ctx, "ranks")), count_(Attr<int>(ctx, "N")) {}

 protected:
  virtual void RunOn(tf::OpKernelContext* ctx, std::vector<TableStep> steps,
                     const RecvBuffer& received, const BeforeCommit& agree) = 0;

 private:
  void Run(tf::OpKernelContext* ctx) final {
    JobTransport job;
    std::vector<TableStep> steps(count_);
    for (int i = 0; i < count_; ++i) {
      TableResource& resource = TableAt(ctx, ranks_ + i);
      steps[i].ledger = &resource.ledger;
      steps[i].kept = &resource.routes;
    }
    RecvBuffer received;
    for (int rank = 0; rank < ranks_; ++rank) received.push_back(AsMessage(ctx->input(rank)));
    AllOrNone(job, "agreement: " + NamesOf(steps),
              [&](const BeforeCommit& agree) { RunOn(ctx, steps, received, agree); });
  }

  const int ranks_, count_;
};

REGISTER_OP("MxrecTableApplyReceived")
    .MXREC_RECEIVED.MXREC_SCALED_RATES.SetShapeFn(tf::shape_inference::NoOutputs);

class ApplyReceivedOp : public ReceivedKernel {
 public:
  explicit ApplyReceivedOp(tf::OpKernelConstruction* ctx)
      : ReceivedKernel(ctx), rates_(ctx, *this) {}

 private:
  void RunOn(tf::OpKernelContext* ctx, std::vector<TableStep> steps, const RecvBuffer& received,
             const BeforeCommit& agree) override {
    rates_.Read(ctx, steps);
    const auto outcomes = ApplyGradients(steps, received, WorkersOf(ctx), agree);
    for (size_t i = 0; i < steps.size(); ++i) Report(*steps[i].ledger, outcomes[i]);
  }

  const Rates rates_;
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableApplyReceived").Device(tf::DEVICE_CPU), ApplyReceivedOp);

REGISTER_OP("MxrecTableReceivedNorms").MXREC_RECEIVED.MXREC_NORMS;

class ReceivedNormsOp : public ReceivedKernel {
 public:
  explicit ReceivedNormsOp(tf::OpKernelConstruction* ctx) : ReceivedKernel(ctx), norms_(ctx) {}

 private:
  void RunOn(tf::OpKernelContext* ctx, std::vector<TableStep> steps, const RecvBuffer& received,
             const BeforeCommit&) override {
    norms_.Write(ctx, SquaredNorms(norms_.Marked(std::move(steps)), received, WorkersOf(ctx)));
  }

  const Norms norms_;
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableReceivedNorms").Device(tf::DEVICE_CPU), ReceivedNormsOp);

}  // namespace
}  // namespace mxrec
