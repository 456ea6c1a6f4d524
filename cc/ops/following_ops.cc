// Which optimizer's rule and state a table has. See Table::Follow.
#include "cc/ops/table_resource.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"

namespace mxrec {
namespace {

// Comes before a step of tables that have no optimizer of their own. `leader` is a number that no
// other optimizer has, and `steps` is how many it has taken, or empty if the tables are to count.
REGISTER_OP("MxrecTableFollow")
    .Input("tables: N * resource")
    .Input("hyperparameters: double")
    .Input("leader: int64")
    .Input("steps: int64")
    .Attr("N: int >= 1")
    .Attr("optimizer: string")
    .Attr("hyperparameter_names: list(string)")
    .SetShapeFn(tf::shape_inference::NoOutputs);

class TableFollowOp : public Kernel {
 public:
  explicit TableFollowOp(tf::OpKernelConstruction* ctx)
      : Kernel(ctx),
        count_(Attr<int>(ctx, "N")),
        optimizer_(Attr<std::string>(ctx, "optimizer")),
        names_(Attr<std::vector<std::string>>(ctx, "hyperparameter_names")) {}

 private:
  void Run(tf::OpKernelContext* ctx) override {
    const Hyperparameters hyperparameters = ReadHyperparameters(names_, ctx->input(count_));
    Leader leader{Scalar<int64_t>(ctx, count_ + 1, "leader"),
                  MakeOptimizer(optimizer_, hyperparameters),
                  static_cast<float>(hyperparameters["weight_decay"])};
    if (ctx->input(count_ + 2).NumElements() > 0) {
      leader.steps = Scalar<int64_t>(ctx, count_ + 2, "steps");
    }
    for (int i = 0; i < count_; ++i) TableAt(ctx, i).table.Follow(leader, WorkersOf(ctx));
  }

  const int count_;
  const std::string optimizer_;
  const std::vector<std::string> names_;
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableFollow").Device(tf::DEVICE_CPU), TableFollowOp);

REGISTER_OP("MxrecTableResetOptimizer")
    .Input("table: resource")
    .SetShapeFn(tf::shape_inference::NoOutputs);

class TableResetOptimizerOp : public TableKernel {
  using TableKernel::TableKernel;
  void RunOn(tf::OpKernelContext* ctx, TableResource& resource) override {
    resource.table.ResetOptimizer(WorkersOf(ctx));
  }
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableResetOptimizer").Device(tf::DEVICE_CPU),
                        TableResetOptimizerOp);

}  // namespace
}  // namespace mxrec
