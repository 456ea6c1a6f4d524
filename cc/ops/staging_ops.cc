// A checkpoint is read into a staged table, which then replaces the live one or is laid over it.
#include "cc/core/table/host_table.h"
#include "cc/core/training/ledger_state.h"
#include "cc/ops/table_resource.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"

namespace mxrec {
namespace {

// An empty table with the options of another. One `for_deltas` has no bound, and is all in RAM. Any
// other has room for `spare_rows` beyond the bound.
REGISTER_OP("MxrecTableStage")
    .Input("table: resource")
    .Output("staged: resource")
    .Attr("rows_only: bool")
    .Attr("for_deltas: bool")
    .Attr("spare_rows: int >= 0 = 0")
    .SetIsStateful()
    .SetShapeFn(tf::shape_inference::ScalarShape);

class TableStageOp : public Kernel {
 public:
  explicit TableStageOp(tf::OpKernelConstruction* ctx)
      : Kernel(ctx),
        rows_only_(Attr<bool>(ctx, "rows_only")),
        for_deltas_(Attr<bool>(ctx, "for_deltas")),
        spare_rows_(Attr<int>(ctx, "spare_rows")) {}

 private:
  void Run(tf::OpKernelContext* ctx) override {
    const TableResource& like = ResourceAt(ctx, 0);
    TableOptions options = like.table.options();
    options.rows_only = rows_only_;
    options.capacity += spare_rows_;
    if (for_deltas_) {
      options.capacity = kMaxRows;
      options.ssd_folders.clear();
    }
    std::unique_ptr<Table> staged = for_deltas_ ? std::make_unique<HostTable>(std::move(options))
                                                : like.table.Another(std::move(options));
    *Output<tf::ResourceHandle>(ctx, 0, {}) = tf::ResourceHandle::MakeRefCountingHandle(
        new TableResource(std::move(staged), like.ledger.max_bytes(), /*awaits_rows=*/false),
        ctx->device()->name());
  }

  const bool rows_only_, for_deltas_;
  const int spare_rows_;
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableStage").Device(tf::DEVICE_CPU), TableStageOp);

REGISTER_OP("MxrecTableAdopt")
    .Input("table: resource")
    .Input("staged: resource")
    .Input("checkpoint: int64")
    .SetShapeFn(tf::shape_inference::NoOutputs);

class TableAdoptOp : public TableKernel {
  using TableKernel::TableKernel;
  Access access() const override { return Access::kReplace; }
  void RunOn(tf::OpKernelContext* ctx, TableResource& resource) override {
    TableResource& staged = TableAt(ctx, 1);
    const auto checkpoint = Scalar<int64_t>(ctx, 2, "checkpoint");
    ImportAccumulated(resource.ledger, ExportAccumulated(staged.ledger),
                      [&] { resource.table.Adopt(staged.table, checkpoint); });
  }
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableAdopt").Device(tf::DEVICE_CPU), TableAdoptOp);

// Each input has an entry for each table, as in Table::Changes.
REGISTER_OP("MxrecTableOverlay")
    .Input("tables: count * resource")
    .Input("staged: count * resource")
    .Input("removed: count * int64")
    .Input("versions: int64")
    .Input("checkpoints: int64")
    .Attr("count: int >= 1")
    .SetShapeFn(tf::shape_inference::NoOutputs);

class TableOverlayOp : public Kernel {
  using Kernel::Kernel;
  void Run(tf::OpKernelContext* ctx) override {
    const int count = ctx->num_inputs() / 3;
    const tf::Tensor &versions = ctx->input(3 * count), &checkpoints = ctx->input(3 * count + 1);
    RequireShape(versions, {count}, "versions");
    RequireShape(checkpoints, {count}, "checkpoints");
    std::vector<Table::Changes> changes;
    for (int i = 0; i < count; ++i) {
      changes.push_back({&TableAt(ctx, i, Access::kChange).table, &TableAt(ctx, count + i).table,
                         ToVector<int64_t>(ctx->input(2 * count + i)), Data<uint64_t>(versions)[i],
                         Data<int64_t>(checkpoints)[i]});
    }
    Table::OverlayAll(std::move(changes), WorkersOf(ctx));
    for (int i = 0; i < count; ++i) {
      ImportAccumulated(ResourceAt(ctx, i).ledger,
                        ExportAccumulated(ResourceAt(ctx, count + i).ledger), [] {});
    }
  }
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableOverlay").Device(tf::DEVICE_CPU), TableOverlayOp);

}  // namespace
}  // namespace mxrec
