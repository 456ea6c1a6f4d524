#pragma once

#include <atomic>

#include "cc/core/sharding/routing_plan.h"
#include "cc/core/table/table.h"
#include "cc/core/training/ledger.h"
#include "cc/ops/anchor_watch.h"
#include "cc/ops/kernel.h"
#include "tensorflow/core/framework/resource_base.h"
#include "tensorflow/core/framework/resource_handle.h"

namespace mxrec {

// Owned by the tensors that hold its handle: the table is freed with the last of them.
struct TableResource : tf::ResourceBase {
  TableResource(std::unique_ptr<Table> made, int64_t max_unapplied_bytes, bool awaits_rows)
      : owned(std::move(made)), ledger(table, max_unapplied_bytes), awaits_rows(awaits_rows) {}
  std::string DebugString() const override { return "mxrec table '" + table.name() + "'"; }

  const std::unique_ptr<Table> owned;
  Table& table = *owned;
  Ledger ledger;
  KeptRoutes routes;
  AnchorWatch anchor;
  std::atomic<bool> awaits_rows;
};

[[noreturn]] inline void FailAnchorWritten(const Table& table) {
  Fail(Error::Code::kFailedPrecondition, "The anchor of table '", table.name(),
       "' was set or updated like an ordinary variable, which changed no row. To train the table, "
       "pass model.trainable_variables to a Keras 3 optimizer, or to "
       "mxrec.apply_table_gradients. To copy it, use get_weights() and set_weights(). If a "
       "checkpoint was restored, it holds no rows for this table.");
}

[[noreturn]] inline void FailNotRestored(const Table& table) {
  Fail(Error::Code::kFailedPrecondition, "Table '", table.name(),
       "' was loaded from a SavedModel without its rows. Call tf.saved_model.load eagerly, and "
       "with its checkpoint. In a Session, use tf.compat.v1.saved_model.load. An export with "
       "live=True gets its rows only from `mxrec serve`.");
}

inline Hyperparameters ReadHyperparameters(const std::vector<std::string>& names,
                                           const tf::Tensor& values) {
  RequireShape(values, {static_cast<int64_t>(names.size())}, "hyperparameters");
  std::map<std::string, double> named;
  for (size_t i = 0; i < names.size(); ++i) named[names[i]] = Data<double>(values)[i];
  return named;
}

// The table whose handle is this input, in whatever state it is.
inline TableResource& ResourceAt(tf::OpKernelContext* ctx, int input) {
  RequireShape(ctx->input(input), {}, "The table's handle");
  const tf::ResourceHandle& handle = *Data<tf::ResourceHandle>(ctx->input(input));
  if (!handle.IsRefCounting()) FailInvalid("'", handle.name(), "' is not an mxrec table.");
  const auto found = handle.GetResource<TableResource>();
  Check(found.status());
  return **found;
}

// What an op does to a table's rows. All but kReplace first report rows that should be there and
// are not.
enum class Access { kRead, kSave, kChange, kReplace };

inline TableResource& TableAt(tf::OpKernelContext* ctx, int input, Access access = Access::kRead) {
  TableResource& resource = ResourceAt(ctx, input);
  if (access == Access::kReplace) {
    resource.awaits_rows = false;
  } else if (resource.awaits_rows && access != Access::kSave) {  // A restore starts with a save.
    FailNotRestored(resource.table);
  } else if (resource.anchor.WasWritten()) {
    FailAnchorWritten(resource.table);
  }
  if (access == Access::kChange || access == Access::kReplace) resource.anchor.Renew();
  return resource;
}

// A kernel whose first input is a table's handle.
class TableKernel : public Kernel {
 public:
  using Kernel::Kernel;

 protected:
  virtual Access access() const { return Access::kRead; }
  virtual void RunOn(tf::OpKernelContext* ctx, TableResource& resource) = 0;

 private:
  void Run(tf::OpKernelContext* ctx) final { RunOn(ctx, TableAt(ctx, 0, access())); }
};

}  // namespace mxrec
