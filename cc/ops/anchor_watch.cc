#include "cc/ops/anchor_watch.h"

#include <algorithm>

#include "cc/ops/table_resource.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"

namespace mxrec {

void AnchorWatch::Start(tf::core::RefCountPtr<tf::Var> variable) {
  const std::lock_guard lock(mutex_);
  variable_ = std::move(variable);
  PutZeros();
}

bool AnchorWatch::started() const {
  const std::lock_guard lock(mutex_);
  return variable_ != nullptr;
}

bool AnchorWatch::WasWritten() {
  const std::lock_guard lock(mutex_);
  if (variable_ == nullptr) return false;
  {
    const tf::tf_shared_lock reading(*variable_->mu());
    if (variable_->tensor()->data() == zeros_.data()) return false;
  }
  PutZeros();
  return true;
}

void AnchorWatch::Renew() {
  const std::lock_guard lock(mutex_);
  if (variable_ != nullptr) PutZeros();
}

bool AnchorWatch::IsCurrent(const tf::Tensor& value) const {
  const std::lock_guard lock(mutex_);
  return variable_ == nullptr || value.data() == zeros_.data();
}

void AnchorWatch::PutZeros() {
  zeros_ = tf::Tensor(tf::DT_FLOAT, {kTicketSize});
  std::fill_n(static_cast<float*>(zeros_.data()), kTicketSize, 0);
  const tf::mutex_lock writing(*variable_->mu());
  *variable_->tensor() = zeros_;
  // In this mode, which a sparse access turns on, writes are made in place.
  variable_->copy_on_read_mode = false;
}

namespace {

REGISTER_OP("MxrecTableWatchAnchor")
    .Input("table: resource")
    .Input("anchor: resource")
    .SetShapeFn(tf::shape_inference::NoOutputs);

class WatchAnchorOp : public TableKernel {
  using TableKernel::TableKernel;
  void RunOn(tf::OpKernelContext* ctx, TableResource& resource) override {
    resource.anchor.Start(VariableAt(ctx, 1, "The anchor's handle"));
  }
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableWatchAnchor").Device(tf::DEVICE_CPU), WatchAnchorOp);

// For a value that a stateless call gives in place of the anchor.
REGISTER_OP("MxrecTableCheckAnchor")
    .Input("table: resource")
    .Input("value: float")
    .SetShapeFn(tf::shape_inference::NoOutputs);

class CheckAnchorOp : public TableKernel {
  using TableKernel::TableKernel;
  void RunOn(tf::OpKernelContext* ctx, TableResource& resource) override {
    if (resource.anchor.IsCurrent(ctx->input(1))) return;
    Fail(Error::Code::kFailedPrecondition, "Table '", resource.table.name(),
         "' can be called with its own, present rows only, but a stateless call gave it other "
         "weights. Pass the model's own variables, or call set_weights() first.");
  }
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableCheckAnchor").Device(tf::DEVICE_CPU), CheckAnchorOp);

}  // namespace
}  // namespace mxrec
