#pragma once

#include "cc/core/ledger.h"
#include "cc/core/table.h"
#include "cc/ops/kernel.h"
#include "tensorflow/core/framework/resource_base.h"
#include "tensorflow/core/framework/resource_handle.h"

namespace mxrec {

// Owned by the tensors that hold its handle: the table is freed with the last of them.
struct TableResource : tf::ResourceBase {
  TableResource(TableOptions options, int64_t max_pending_bytes)
      : table(std::move(options)), ledger(table, max_pending_bytes) {}
  std::string DebugString() const override { return "mxrec table '" + table.name() + "'"; }

  Table table;
  Ledger ledger;
};

// The table whose handle is this input.
inline TableResource& TableAt(tf::OpKernelContext* ctx, int input) {
  RequireShape(ctx->input(input), {}, "The table's handle");
  const tf::ResourceHandle& handle = *Data<tf::ResourceHandle>(ctx->input(input));
  if (!handle.IsRefCounting()) FailInvalid("'", handle.name(), "' is not an mxrec table.");
  const auto resource = handle.GetResource<TableResource>();
  Check(resource.status());
  return **resource;
}

// A kernel whose first input is a table's handle.
class TableKernel : public Kernel {
 public:
  using Kernel::Kernel;

 protected:
  virtual void RunOn(tf::OpKernelContext* ctx, TableResource& resource) = 0;

 private:
  void Run(tf::OpKernelContext* ctx) final { RunOn(ctx, TableAt(ctx, 0)); }
};

}  // namespace mxrec
