// Reading a table directly: its keys, its rows and its counts.
#include "cc/ops/table_resource.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"

namespace mxrec {
namespace {

// A vector that names some rows, and their values.
absl::Status RowShapes(InferenceContext* c) {
  int64_t dim;
  TF_RETURN_IF_ERROR(c->GetAttr("dim", &dim));
  const auto count = c->UnknownDim();
  c->set_output(0, c->Vector(count));
  c->set_output(1, c->Matrix(count, dim));
  return absl::OkStatus();
}

absl::Status ScalarShapes(InferenceContext* c) {
  for (int i = 0; i < c->num_outputs(); ++i) c->set_output(i, c->Scalar());
  return absl::OkStatus();
}

absl::Status ShapeOfKeys(InferenceContext* c) {
  c->set_output(0, c->input(1));
  return absl::OkStatus();
}

AllocateExport KeysAndValues(tf::OpKernelContext* ctx, const Table& table) {
  return [ctx, dim = table.dim()](int64_t count, bool) {
    return ExportArrays{Output<int64_t>(ctx, 0, {count}), Output<float>(ctx, 1, {count, dim})};
  };
}

REGISTER_OP("MxrecTableExport")
    .Input("table: resource")
    .Output("keys: int64")
    .Output("values: float")
    .Attr("dim: int >= 1")
    .SetShapeFn(RowShapes);

class TableExportOp : public TableKernel {
  using TableKernel::TableKernel;
  void RunOn(tf::OpKernelContext* ctx, TableResource& resource) override {
    ExportRange range;
    range.rows_only = range.by_key = true;
    resource.table.Export(range, KeysAndValues(ctx, resource.table), WorkersOf(ctx));
  }
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableExport").Device(tf::DEVICE_CPU), TableExportOp);

REGISTER_OP("MxrecTableExportStrings")
    .Input("table: resource")
    .Output("strings: string")
    .Output("values: float")
    .Attr("dim: int >= 1")
    .SetShapeFn(RowShapes);

class ExportStringsOp : public TableKernel {
  using TableKernel::TableKernel;
  void RunOn(tf::OpKernelContext* ctx, TableResource& resource) override {
    const Table& table = resource.table;
    std::vector<int64_t> keys;
    const auto allocate = [&](int64_t count, bool) {
      keys.resize(count);
      return ExportArrays{keys.data(), Output<float>(ctx, 1, {count, table.dim()})};
    };
    ExportRange range;
    range.strings = range.rows_only = range.by_key = true;
    const KeyStrings strings = table.Export(range, allocate, WorkersOf(ctx)).strings;
    const int64_t count = keys.size();
    if (const int64_t lacking = count - strings.keys.size()) {
      Fail(Error::Code::kFailedPrecondition, "Table '", table.name(), "' has no string for ",
           lacking, " of its ", count,
           " keys, which came as integers or from a save without strings. Each gets "
           "its string when that is next trained or assigned. Until then, use export().");
    }
    tf::tstring* out = Output<tf::tstring>(ctx, 0, {count});
    strings.ForEach(
        [&](int64_t, std::string_view text) { (out++)->assign(text.data(), text.size()); });
  }
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableExportStrings").Device(tf::DEVICE_CPU), ExportStringsOp);

REGISTER_OP("MxrecTableSample")
    .Input("table: resource")
    .Input("count: int64")
    .Output("keys: int64")
    .Output("values: float")
    .Attr("dim: int >= 1")
    .SetShapeFn(RowShapes);

class TableSampleOp : public TableKernel {
  using TableKernel::TableKernel;
  void RunOn(tf::OpKernelContext* ctx, TableResource& resource) override {
    resource.table.Sample(Scalar<int64_t>(ctx, 1, "count"), KeysAndValues(ctx, resource.table),
                          WorkersOf(ctx));
  }
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableSample").Device(tf::DEVICE_CPU), TableSampleOp);

REGISTER_OP("MxrecTableContains")
    .Input("table: resource")
    .Input("keys: int64")
    .Output("found: bool")
    .SetShapeFn(ShapeOfKeys);

class TableContainsOp : public TableKernel {
  using TableKernel::TableKernel;
  void RunOn(tf::OpKernelContext* ctx, TableResource& resource) override {
    const tf::Tensor& keys = ctx->input(1);
    resource.table.Contains(Data<int64_t>(keys), keys.NumElements(),
                            Output<bool>(ctx, 0, keys.shape()), WorkersOf(ctx));
  }
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableContains").Device(tf::DEVICE_CPU), TableContainsOp);

REGISTER_OP("MxrecTablePrefetch")
    .Input("table: resource")
    .Input("keys: int64")
    .SetShapeFn(tf::shape_inference::NoOutputs);

// It takes a table in any state, and leaves it to the lookup to complain.
class TablePrefetchOp : public Kernel {
  using Kernel::Kernel;
  void Run(tf::OpKernelContext* ctx) override {
    ResourceAt(ctx, 0).table.Prefetch(Data<int64_t>(ctx->input(1)), ctx->input(1).NumElements());
  }
};
REGISTER_KERNEL_BUILDER(Name("MxrecTablePrefetch").Device(tf::DEVICE_CPU), TablePrefetchOp);

REGISTER_OP("MxrecTableUsage")
    .Input("table: resource")
    .Input("keys: int64")
    .Output("scores: double")
    .SetShapeFn(ShapeOfKeys);

class TableUsageOp : public TableKernel {
  using TableKernel::TableKernel;
  void RunOn(tf::OpKernelContext* ctx, TableResource& resource) override {
    const tf::Tensor& keys = ctx->input(1);
    resource.table.Usage(Data<int64_t>(keys), keys.NumElements(),
                         Output<double>(ctx, 0, keys.shape()), WorkersOf(ctx));
  }
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableUsage").Device(tf::DEVICE_CPU), TableUsageOp);

// Those that MxrecTableStats, whose outputs stored graphs rely on, has no place for.
REGISTER_OP("MxrecTableMoreStats")
    .Input("table: resource")
    .Output("looked_up: int64")
    .Output("missed: int64")
    .Output("left_out: int64")
    .SetShapeFn(ScalarShapes);

class MoreStatsOp : public TableKernel {
  using TableKernel::TableKernel;
  void RunOn(tf::OpKernelContext* ctx, TableResource& resource) override {
    const TableStats stats = resource.table.stats();
    *Output<int64_t>(ctx, 0, {}) = stats.looked_up;
    *Output<int64_t>(ctx, 1, {}) = stats.missed;
    *Output<int64_t>(ctx, 2, {}) = stats.left_out;
  }
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableMoreStats").Device(tf::DEVICE_CPU), MoreStatsOp);

REGISTER_OP("MxrecTableStats")
    .Input("table: resource")
    .Output("keys: int64")
    .Output("pending_keys: int64")
    .Output("disk_keys: int64")
    .Output("bytes: int64")
    .Output("disk_bytes: int64")
    .Output("inserted: int64")
    .Output("evicted: int64")
    .Output("steps: int64")
    .Output("clock: int64")
    .Output("skipped_steps: int64")
    .Output("gradient_bytes: int64")
    .Output("reads: int64")
    .Output("misses: int64")
    .Output("table_seed: int64")
    .Output("version: int64")
    .Output("delta_base: int64")
    .SetShapeFn(ScalarShapes);

class TableStatsOp : public TableKernel {
  using TableKernel::TableKernel;
  void RunOn(tf::OpKernelContext* ctx, TableResource& resource) override {
    const TableStats stats = resource.table.stats();
    const TableCounters& counters = stats.counters;
    int output = 0;
    for (const int64_t value :
         {stats.keys, stats.pending_keys, stats.disk_keys, stats.bytes, stats.disk_bytes,
          counters.inserted, counters.evicted, counters.step, counters.clock.now,
          resource.ledger.skipped_steps(), resource.ledger.bytes(), stats.reads, stats.misses,
          static_cast<int64_t>(counters.seed), static_cast<int64_t>(stats.version),
          stats.delta_base}) {
      *Output<int64_t>(ctx, output++, {}) = value;
    }
  }
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableStats").Device(tf::DEVICE_CPU), TableStatsOp);

}  // namespace
}  // namespace mxrec
