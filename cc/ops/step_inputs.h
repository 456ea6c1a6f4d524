// The inputs and attributes that the ops of a step share.
#pragma once

#include <cmath>
#include <vector>

#include "cc/core/sharding/sharded_update.h"
#include "cc/ops/table_resource.h"

namespace mxrec {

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
      RequireShape(tickets, {kTicketSize}, "The gradient of a table's anchor");
      TableResource& resource = TableAt(ctx, i, Access::kChange);
      steps.push_back({{&resource.ledger, Data<float>(tickets), 0}, false, &resource.routes});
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

// The last inputs of an op that updates rows. `decays` says for each table whether this step
// applies its weight decay; if it is empty, all do. `clip_values` is empty or has each table's
// TableGradient::clip_value, and `scales` has each table's TableGradient::scale. The op without
// `scales` remains for stored graphs.
#define MXREC_RATES                    \
  Input("learning_rates: N * float")   \
      .Attr("decays: list(bool) = []") \
      .Attr("clip_values: list(float) = []")
#define MXREC_SCALED_RATES MXREC_RATES.Input("scales: float")

class Rates {
 public:
  Rates(tf::OpKernelConstruction* ctx, const tf::OpKernel& kernel)
      : first_(InputStart(kernel, "learning_rates")),
        decays_(Attr<std::vector<bool>>(ctx, "decays")),
        clip_values_(Attr<std::vector<float>>(ctx, "clip_values")) {
    const int count = Attr<int>(ctx, "N");
    if (!decays_.empty()) decays_ = ListAttr<bool>(ctx, "decays", count);
    if (!clip_values_.empty()) clip_values_ = ListAttr<float>(ctx, "clip_values", count);
  }

  void Read(tf::OpKernelContext* ctx, std::vector<TableStep>& steps) const {
    const int count = steps.size(), scales = first_ + count;
    const bool scaled = scales < ctx->num_inputs();
    if (scaled) RequireShape(ctx->input(scales), {count}, "scales");
    for (int i = 0; i < count; ++i) {
      steps[i].learning_rate = Scalar<float>(ctx, first_ + i, "The learning rate");
      steps[i].decays = decays_.empty() || decays_[i];
      if (!clip_values_.empty()) steps[i].clip_value = clip_values_[i];
      if (scaled) steps[i].scale = Data<float>(ctx->input(scales))[i];
    }
  }

 private:
  const int first_;
  std::vector<bool> decays_;
  std::vector<float> clip_values_;
};

// The output of an op that returns SquaredNorms.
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

inline void Report(const Ledger& ledger, StepOutcome outcome) {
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

}  // namespace mxrec
