// The life of a table's snapshot, as in table.h. table_state_ops.cc has the op that reads it.
#include "cc/ops/table_resource.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"

namespace mxrec {
namespace {

REGISTER_OP("MxrecTableBeginSnapshot")
    .Input("table: resource")
    .Input("checkpoint: int64")
    .Input("delta: bool")
    .Input("most_backlog: int64")
    .Input("holds_changes_back: bool")
    .SetShapeFn(tf::shape_inference::NoOutputs);

class BeginSnapshotOp : public TableKernel {
  using TableKernel::TableKernel;
  void RunOn(tf::OpKernelContext* ctx, TableResource& resource) override {
    resource.table.BeginSnapshot(
        {Scalar<int64_t>(ctx, 1, "checkpoint"), Scalar<bool>(ctx, 2, "delta"),
         Scalar<int64_t>(ctx, 3, "most_backlog"), Scalar<bool>(ctx, 4, "holds_changes_back")});
  }
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableBeginSnapshot").Device(tf::DEVICE_CPU), BeginSnapshotOp);

REGISTER_OP("MxrecTableSnapshotBacklogs")
    .Input("tables: N * resource")
    .Output("bytes: int64")
    .Attr("N: int >= 1")
    .SetShapeFn(tf::shape_inference::UnknownShape);

class SnapshotBacklogsOp : public Kernel {
  using Kernel::Kernel;
  void Run(tf::OpKernelContext* ctx) override {
    int64_t* const bytes = Output<int64_t>(ctx, 0, {ctx->num_inputs()});
    for (int i = 0; i < ctx->num_inputs(); ++i) {
      bytes[i] = ResourceAt(ctx, i).table.SnapshotBacklog();
    }
  }
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableSnapshotBacklogs").Device(tf::DEVICE_CPU),
                        SnapshotBacklogsOp);

// It takes a table in any state, because other calls may be waiting for it.
REGISTER_OP("MxrecTableEndSnapshot")
    .Input("table: resource")
    .Input("checkpoint: int64")
    .Input("saved: bool")
    .SetShapeFn(tf::shape_inference::NoOutputs);

class EndSnapshotOp : public Kernel {
  using Kernel::Kernel;
  void Run(tf::OpKernelContext* ctx) override {
    ResourceAt(ctx, 0).table.EndSnapshot(Scalar<int64_t>(ctx, 1, "checkpoint"),
                                         Scalar<bool>(ctx, 2, "saved"));
  }
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableEndSnapshot").Device(tf::DEVICE_CPU), EndSnapshotOp);

}  // namespace
}  // namespace mxrec
