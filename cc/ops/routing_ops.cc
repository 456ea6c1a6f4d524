// Finding the rows of sharded tables on their owners. See cc/core/sharding/sharded_lookup.h.
#include "cc/core/sharding/key_partition.h"
#include "cc/core/sharding/sharded_lookup.h"
#include "cc/ops/features.h"
#include "cc/ops/job_transport.h"
#include "cc/ops/message_tensors.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"

namespace mxrec {
namespace {

REGISTER_OP("MxrecKeyOwners")
    .Input("keys: int64")
    .Output("owners: int32")
    .Attr("ranks: int >= 1")
    .SetShapeFn(tf::shape_inference::UnchangedShape);

class KeyOwnersOp : public Kernel {
 public:
  explicit KeyOwnersOp(tf::OpKernelConstruction* ctx)
      : Kernel(ctx), ranks_(Attr<int>(ctx, "ranks")) {}

 private:
  void Run(tf::OpKernelContext* ctx) override {
    const tf::Tensor& keys = ctx->input(0);
    std::transform(Data<int64_t>(keys), Data<int64_t>(keys) + keys.NumElements(),
                   Output<int32_t>(ctx, 0, keys.shape()),
                   [this](int64_t key) { return OwnerOf(key, ranks_); });
  }

  const int ranks_;
};
REGISTER_KERNEL_BUILDER(Name("MxrecKeyOwners").Device(tf::DEVICE_CPU), KeyOwnersOp);

// Gets the rows of N features from their owners, and serves other ranks' requests. The outputs are
// for MxrecTableLookup. `keep_routes` says that a gradient may follow.
REGISTER_OP("MxrecTableFetch")
    .Input("tables: N * resource")
    .Input("keys: N * int64")
    .Input("defaults: float")
    .Output("replies: uint8")
    .Output("places: N * int64")
    .Attr("N: int >= 1")
    .Attr("pooled: list(bool)")
    .Attr("send_counts: list(int)")
    .Attr("anchored: list(bool)")
    .Attr("narrow: list(bool)")
    .Attr("keep_routes: list(bool)")
    .Attr("training: bool")
    .SetShapeFn(MessageShapes);

class FetchOp : public Kernel {
 public:
  explicit FetchOp(tf::OpKernelConstruction* ctx)
      : Kernel(ctx),
        count_(Attr<int>(ctx, "N")),
        send_counts_(ListAttr<int64_t>(ctx, "send_counts", count_)),
        pooled_(ListAttr<bool>(ctx, "pooled", count_)),
        half_width_(ListAttr<bool>(ctx, "narrow", count_)),
        keep_routes_(ListAttr<bool>(ctx, "keep_routes", count_)),
        trained_(ListAttr<bool>(ctx, "anchored", count_)) {
    if (!Attr<bool>(ctx, "training")) trained_.assign(trained_.size(), false);
  }

 private:
  void Run(tf::OpKernelContext* ctx) override {
    JobTransport job;
    std::vector<const Table*> tables;
    std::vector<RoutedFeature> routed;
    std::vector<ServedFeature> served;
    for (int i = 0; i < count_; ++i) {
      const tf::Tensor& keys = ctx->input(count_ + i);
      const int64_t ids = CheckedIdCount(keys.NumElements());
      TableResource& resource = TableAt(ctx, i);
      uint8_t* const places = Output<uint8_t>(ctx, 1 + i, {PlacesBytes(ids, job.ranks()) / 8});
      tables.push_back(&resource.table);
      routed.push_back({&resource.table, Data<int64_t>(keys), ids, pooled_[i], send_counts_[i],
                        places, keep_routes_[i] ? &resource.routes : nullptr, half_width_[i]});
      served.push_back({&resource.table, /*default_row=*/nullptr, trained_[i], &resource.routes});
    }
    const auto defaults = DefaultRows(ctx->input(2 * count_), tables, trained_);
    for (int i = 0; i < count_; ++i) served[i].default_row = defaults[i];

    const auto replies = [ctx](int64_t bytes) { return MessageOutput(ctx, 0, bytes); };
    Fetch(routed, served, job, NamesOf(tables), replies, WorkersOf(ctx));
  }

  const int count_;
  const std::vector<int64_t> send_counts_;
  const std::vector<bool> pooled_, half_width_, keep_routes_;
  std::vector<bool> trained_;
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableFetch").Device(tf::DEVICE_CPU), FetchOp);

}  // namespace
}  // namespace mxrec
