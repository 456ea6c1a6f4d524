// Creating a table, and changing it directly.
#include <algorithm>
#include <mutex>
#include <optional>

#include "cc/core/table/host_table.h"
#include "cc/ops/job_transport.h"
#include "cc/ops/string_tensors.h"
#include "cc/ops/table_resource.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"

namespace mxrec {
namespace {

// The enumerator with this name.
template <class Enum, size_t kCount>
Enum Named(const std::string& name, const char* const (&names)[kCount]) {
  return static_cast<Enum>(std::find(names, names + kCount, name) - names);
}

// `padding_idx` and `eviction_threshold` hold one number or none. `capacity` 0 is a growing table.
//
// Eager code runs the op once and keeps the handle, so each run makes a table. A Session runs the
// node again for every call that needs the handle, so there a node stands for one table.
// A table that `awaits_rows` is a SavedModel's, and refuses all use until they are restored.
REGISTER_OP("MxrecTableCreate")
    .Input("padding_keys: int64")
    .Input("hyperparameters: double")
    .Output("table: resource")
    .Attr("table_name: string")
    .Attr("dim: int")
    .Attr("capacity: int >= 0")
    .Attr("capacity_argument: string")
    .Attr("padding_idx: list(int)")
    .Attr("initializer: string")
    .Attr("initializer_offset: float")
    .Attr("initializer_scale: float")
    .Attr("table_seed: int")
    .Attr("optimizer: string")
    .Attr("hyperparameter_names: list(string)")
    .Attr("max_pending_bytes: int >= 1")
    .Attr("ssd_folders: list(string)")
    .Attr("ram_rows: int >= 0")
    .Attr("access_threshold: int >= 0")
    .Attr("count_weight: int >= 1")
    .Attr("eviction_threshold: list(int)")
    .Attr("awaits_rows: bool = false")
    .Attr("mask_zero: bool = false")
    .Attr("keep_strings: bool = false")
    .Attr("row_dtype: {'float32', 'bfloat16', 'float16'} = 'float32'")
    .Attr("when_full: {'error', 'lru', 'lfu'} = 'error'")
    .Attr("halving_period: int >= 1 = 1")
    .Attr("follows: bool = false")
    .Attr("count_keys: bool = false")
    .SetIsStateful()
    .SetShapeFn(tf::shape_inference::ScalarShape);

class TableCreateOp : public Kernel {
 public:
  explicit TableCreateOp(tf::OpKernelConstruction* ctx)
      : Kernel(ctx),
        initializer_(Attr<std::string>(ctx, "initializer")),
        optimizer_(Attr<std::string>(ctx, "optimizer")),
        names_(Attr<std::vector<std::string>>(ctx, "hyperparameter_names")),
        max_unapplied_bytes_(Attr<int64_t>(ctx, "max_pending_bytes")),
        awaits_rows_(Attr<bool>(ctx, "awaits_rows")) {
    options_.name = Attr<std::string>(ctx, "table_name");
    options_.dim = Attr<int>(ctx, "dim");
    if (const auto capacity = Attr<int64_t>(ctx, "capacity")) options_.capacity = capacity;
    options_.capacity_argument = Attr<std::string>(ctx, "capacity_argument");
    for (const int64_t key : Attr<std::vector<int64_t>>(ctx, "padding_idx")) {
      options_.padding_idx = key;
    }
    options_.follows = Attr<bool>(ctx, "follows");
    options_.counts_keys = Attr<bool>(ctx, "count_keys");
    options_.masks_zero = Attr<bool>(ctx, "mask_zero");
    options_.keeps_strings = Attr<bool>(ctx, "keep_strings");
    options_.row_type = Named<RowType>(Attr<std::string>(ctx, "row_dtype"), kRowTypeNames);
    options_.when_full = Named<WhenFull>(Attr<std::string>(ctx, "when_full"), kWhenFullNames);
    options_.halving_period = Attr<int64_t>(ctx, "halving_period");
    options_.initializer.offset = Attr<float>(ctx, "initializer_offset");
    options_.initializer.scale = Attr<float>(ctx, "initializer_scale");
    options_.seed = Attr<int64_t>(ctx, "table_seed");
    options_.ssd_folders = Attr<std::vector<std::string>>(ctx, "ssd_folders");
    options_.ram_rows = Attr<int64_t>(ctx, "ram_rows");
    options_.access_threshold = Attr<int>(ctx, "access_threshold");
    options_.count_weight = Attr<int>(ctx, "count_weight");
    for (const int64_t age : Attr<std::vector<int64_t>>(ctx, "eviction_threshold")) {
      options_.eviction_threshold = age;
    }
  }

 private:
  void Run(tf::OpKernelContext* ctx) override {
    tf::ResourceHandle* const handle = Output<tf::ResourceHandle>(ctx, 0, {});
    if (ctx->session_state() == nullptr) {
      *handle = NewTable(ctx);
      return;
    }
    const std::lock_guard lock(mutex_);
    if (!of_session_) of_session_ = NewTable(ctx);
    *handle = *of_session_;
  }

  tf::ResourceHandle NewTable(tf::OpKernelContext* ctx) const {
    const Hyperparameters hyperparameters = ReadHyperparameters(names_, ctx->input(1));
    TableOptions options = options_;
    options.padding_keys = ToVector<int64_t>(ctx->input(0));
    options.initializer.kind = Initializer::ParseKind(initializer_);
    options.optimizer = MakeOptimizer(optimizer_, hyperparameters);
    options.weight_decay = hyperparameters["weight_decay"];
    options.transform = GradientTransform::From(hyperparameters);
    options.constraint = Constraint::From(hyperparameters);
    options.decays_absent_rows = hyperparameters.Or("decay_absent_rows", 0) != 0;
    return tf::ResourceHandle::MakeRefCountingHandle(
        new TableResource(std::make_unique<HostTable>(std::move(options)), max_unapplied_bytes_,
                          awaits_rows_),
        ctx->device()->name());
  }

  TableOptions options_;
  const std::string initializer_, optimizer_;
  const std::vector<std::string> names_;
  const int64_t max_unapplied_bytes_;
  const bool awaits_rows_;
  // A Session has one kernel for each stateful node, whatever is fetched, until it closes.
  std::mutex mutex_;
  std::optional<tf::ResourceHandle> of_session_;
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableCreate").Device(tf::DEVICE_CPU), TableCreateOp);

// `with_ranks`, every rank runs this op, and it fails on all or on none.
REGISTER_OP("MxrecTableAssign")
    .Input("table: resource")
    .Input("keys: int64")
    .Input("values: float")
    .Attr("with_ranks: bool = false")
    .SetShapeFn(tf::shape_inference::NoOutputs);

// `strings` has the shape of `keys`.
REGISTER_OP("MxrecTableAssignWithStrings")
    .Input("table: resource")
    .Input("keys: int64")
    .Input("values: float")
    .Input("strings: string")
    .Attr("with_ranks: bool = false")
    .SetShapeFn(tf::shape_inference::NoOutputs);

class TableAssignOp : public TableKernel {
 public:
  explicit TableAssignOp(tf::OpKernelConstruction* ctx)
      : TableKernel(ctx), with_ranks_(Attr<bool>(ctx, "with_ranks")) {}

 private:
  Access access() const override { return Access::kChange; }

  void RunOn(tf::OpKernelContext* ctx, TableResource& resource) override {
    if (!with_ranks_) return Assign(ctx, resource.table, {});
    JobTransport job;
    AllOrNone(job, "agreement: " + resource.table.name(),
              [&](const BeforeCommit& agree) { Assign(ctx, resource.table, agree); });
  }

  static void Assign(tf::OpKernelContext* ctx, Table& table, const BeforeCommit& before_commit) {
    const tf::Tensor &keys = ctx->input(1), &values = ctx->input(2);
    RequireShape(values, Shape(keys.shape(), {table.dim()}),
                 "The values for table '" + table.name() + "', a row for each key,");
    const int64_t count = CheckedIdCount(keys.NumElements());
    std::vector<std::string_view> strings;
    if (ctx->num_inputs() > 3) {
      RequireShape(ctx->input(3), keys.shape(), "strings");
      strings = StringsFor(table, ctx->input(3));
    }
    table.Assign(Data<int64_t>(keys), count, Data<float>(values), WorkersOf(ctx),
                 strings.empty() ? nullptr : strings.data(), before_commit);
  }

  const bool with_ranks_;
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableAssign").Device(tf::DEVICE_CPU), TableAssignOp);
REGISTER_KERNEL_BUILDER(Name("MxrecTableAssignWithStrings").Device(tf::DEVICE_CPU), TableAssignOp);

REGISTER_OP("MxrecTableRemove")
    .Input("table: resource")
    .Input("keys: int64")
    .SetShapeFn(tf::shape_inference::NoOutputs);

class TableRemoveOp : public TableKernel {
  using TableKernel::TableKernel;
  Access access() const override { return Access::kChange; }
  void RunOn(tf::OpKernelContext* ctx, TableResource& resource) override {
    resource.table.Remove(Data<int64_t>(ctx->input(1)), ctx->input(1).NumElements());
  }
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableRemove").Device(tf::DEVICE_CPU), TableRemoveOp);

REGISTER_OP("MxrecTableEvict")
    .Input("table: resource")
    .Output("count: int64")
    .SetShapeFn(tf::shape_inference::ScalarShape);

class TableEvictOp : public TableKernel {
  using TableKernel::TableKernel;
  Access access() const override { return Access::kChange; }
  void RunOn(tf::OpKernelContext* ctx, TableResource& resource) override {
    int64_t* const count = Output<int64_t>(ctx, 0, {});
    *count = resource.table.Evict();
  }
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableEvict").Device(tf::DEVICE_CPU), TableEvictOp);

REGISTER_OP("MxrecTableShrink")
    .Input("table: resource")
    .Input("keep: int64")
    .Output("count: int64")
    .SetShapeFn(tf::shape_inference::ScalarShape);

class TableShrinkOp : public TableKernel {
  using TableKernel::TableKernel;
  Access access() const override { return Access::kChange; }
  void RunOn(tf::OpKernelContext* ctx, TableResource& resource) override {
    Table& table = resource.table;
    const auto keep = Scalar<int64_t>(ctx, 1, "The size for table '" + table.name() + "'");
    int64_t* const count = Output<int64_t>(ctx, 0, {});
    *count = table.Shrink(keep, WorkersOf(ctx));
  }
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableShrink").Device(tf::DEVICE_CPU), TableShrinkOp);

REGISTER_OP("MxrecTableSetClock")
    .Input("table: resource")
    .Input("now: int64")
    .SetShapeFn(tf::shape_inference::NoOutputs);

class TableSetClockOp : public TableKernel {
  using TableKernel::TableKernel;
  void RunOn(tf::OpKernelContext* ctx, TableResource& resource) override {
    resource.table.SetClock(
        Scalar<int64_t>(ctx, 1, "The time for table '" + resource.table.name() + "'"));
  }
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableSetClock").Device(tf::DEVICE_CPU), TableSetClockOp);

}  // namespace
}  // namespace mxrec
