// A table's whole state as tensors, and back. mxrec/_table_state.py stores them under these names.
#include "cc/ops/table_resource.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"

namespace mxrec {
namespace {

enum Field { kKeys, kValues, kState, kOptimizer, kCounters, kHeld };

REGISTER_OP("MxrecTableSave")
    .Input("table: resource")
    .Output("keys: int64")
    .Output("values: float")
    .Output("optimizer_state: float")
    .Output("optimizer: uint8")
    .Output("counters: int64")
    .Output("held_entries: int64")
    .Output("held_loss_scales: float")
    .Output("held_keys: int64")
    .Output("held_shares: float")
    .Output("held_upstream: float")
    .SetShapeFn([](InferenceContext* c) {
      for (int i = 0; i < c->num_outputs(); ++i) {
        c->set_output(i, c->UnknownShapeOfRank(i == kValues || i == kState ? 2 : 1));
      }
      return absl::OkStatus();
    });

template <class Values>
void Write(tf::OpKernelContext* ctx, int output, const Values& values) {
  const int64_t size = values.size();
  std::copy(values.begin(), values.end(), Output<typename Values::value_type>(ctx, output, {size}));
}

template <class T>
std::vector<T> Read(const tf::Tensor& tensor) {
  return {Data<T>(tensor), Data<T>(tensor) + tensor.NumElements()};
}

class TableSaveOp : public TableKernel {
  using TableKernel::TableKernel;
  void RunOn(tf::OpKernelContext* ctx, TableResource& resource) override {
    const Table& table = resource.table;
    const auto allocate = [&](int64_t count) {
      return ExportArrays{Output<int64_t>(ctx, kKeys, {count}),
                          Output<float>(ctx, kValues, {count, table.dim()}),
                          Output<float>(ctx, kState, {count, table.state_width()})};
    };
    const auto [step, seed, inserted] = table.Export(allocate, WorkersOf(ctx));
    Write(ctx, kOptimizer, std::string(table.optimizer_name()));
    Write(ctx, kCounters, std::vector<int64_t>{step, static_cast<int64_t>(seed), inserted});
    const HeldGradients held = resource.ledger.ExportHeld();
    Write(ctx, kHeld, held.entries);
    Write(ctx, kHeld + 1, held.loss_scales);
    Write(ctx, kHeld + 2, held.keys);
    Write(ctx, kHeld + 3, held.shares);
    Write(ctx, kHeld + 4, held.upstream);
  }
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableSave").Device(tf::DEVICE_CPU), TableSaveOp);

// If another optimizer wrote the state, the rows are restored and the optimizer starts afresh.
REGISTER_OP("MxrecTableRestore")
    .Input("table: resource")
    .Input("keys: int64")
    .Input("values: float")
    .Input("optimizer_state: float")
    .Input("optimizer: uint8")
    .Input("counters: int64")
    .Input("held_entries: int64")
    .Input("held_loss_scales: float")
    .Input("held_keys: int64")
    .Input("held_shares: float")
    .Input("held_upstream: float")
    .SetShapeFn(tf::shape_inference::NoOutputs);

class TableRestoreOp : public TableKernel {
  using TableKernel::TableKernel;
  void RunOn(tf::OpKernelContext* ctx, TableResource& resource) override {
    Table& table = resource.table;
    const auto field = [ctx](int index) -> const tf::Tensor& { return ctx->input(1 + index); };
    const std::string of_table = " saved for table '" + table.name() + "'";
    const int64_t count = field(kKeys).NumElements();
    const bool same_optimizer = field(kOptimizer).tensor_data() == table.optimizer_name();
    RequireShape(field(kValues), {count, table.dim()}, "The values" + of_table);
    RequireShape(field(kCounters), {3}, "The counters" + of_table);
    if (same_optimizer) {
      RequireShape(field(kState), {count, table.state_width()}, "The optimizer state" + of_table);
    }
    const int64_t* const saved = Data<int64_t>(field(kCounters));
    const TableCounters counters{same_optimizer ? saved[0] : 0, static_cast<uint64_t>(saved[1]),
                                 saved[2]};
    const ImportArrays arrays{Data<int64_t>(field(kKeys)), Data<float>(field(kValues)),
                              same_optimizer ? Data<float>(field(kState)) : nullptr};
    resource.ledger.Import({Read<int64_t>(field(kHeld)), Read<float>(field(kHeld + 1)),
                            Read<int64_t>(field(kHeld + 2)), Read<float>(field(kHeld + 3)),
                            Read<float>(field(kHeld + 4))},
                           [&] { table.Import(arrays, count, counters, WorkersOf(ctx)); });
  }
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableRestore").Device(tf::DEVICE_CPU), TableRestoreOp);

}  // namespace
}  // namespace mxrec
