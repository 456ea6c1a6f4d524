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

// Reads the `pooled` and `send_counts` of N features, whose tables and keys are the first inputs.
class Askers {
 public:
  explicit Askers(tf::OpKernelConstruction* ctx)
      : count_(Attr<int>(ctx, "N")),
        pooled_(ListAttr<bool>(ctx, "pooled", count_)),
        send_counts_(ListAttr<int64_t>(ctx, "send_counts", count_)) {}

  // Their places are the last outputs.
  std::vector<RoutedFeature> Read(tf::OpKernelContext* ctx, int ranks) const {
    std::vector<RoutedFeature> features;
    for (int i = 0; i < count_; ++i) {
      const tf::Tensor& keys = ctx->input(count_ + i);
      const int64_t ids = CheckedIdCount(keys.NumElements());
      features.push_back(
          {&TableAt(ctx, i).table, Data<int64_t>(keys), ids, pooled_[i], send_counts_[i],
           Output<uint8_t>(ctx, ctx->num_outputs() - count_ + i, {PlacesBytes(ids, ranks) / 8})});
    }
    return features;
  }

 private:
  const int count_;
  const std::vector<bool> pooled_;
  const std::vector<int64_t> send_counts_;
};

// Reads the `anchored` and `training` of N features.
class Servers {
 public:
  Servers(tf::OpKernelConstruction* ctx, const tf::OpKernel& kernel)
      : tables_(InputStart(kernel, "tables")),
        defaults_(InputStart(kernel, "defaults")),
        trained_(ListAttr<bool>(ctx, "anchored", Attr<int>(ctx, "N"))) {
    if (!Attr<bool>(ctx, "training")) trained_.assign(trained_.size(), false);
  }

  std::vector<ServedFeature> Read(tf::OpKernelContext* ctx) const {
    std::vector<ServedFeature> features;
    std::vector<const Table*> tables;
    for (const bool trained : trained_) {
      TableResource& resource = TableAt(ctx, tables_ + tables.size());
      features.push_back(
          {tables.emplace_back(&resource.table), nullptr, trained, &resource.routes});
    }
    const auto defaults = DefaultRows(ctx->input(defaults_), tables, trained_);
    for (size_t i = 0; i < features.size(); ++i) features[i].default_row = defaults[i];
    return features;
  }

 private:
  const int tables_, defaults_;
  std::vector<bool> trained_;
};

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
        askers_(ctx),
        servers_(ctx, *this),
        narrow_(ListAttr<bool>(ctx, "narrow", Attr<int>(ctx, "N"))),
        keep_routes_(ListAttr<bool>(ctx, "keep_routes", narrow_.size())) {}

 private:
  void Run(tf::OpKernelContext* ctx) override {
    JobTransport job;
    std::vector<RoutedFeature> routed = askers_.Read(ctx, job.ranks());
    const std::vector<ServedFeature> served = servers_.Read(ctx);
    std::vector<const Table*> tables;
    for (size_t i = 0; i < routed.size(); ++i) {
      routed[i].kept = keep_routes_[i] ? served[i].kept : nullptr;
      routed[i].narrow = narrow_[i];
      tables.push_back(routed[i].table);
    }
    const auto replies = [ctx](int64_t bytes) { return MessageOutput(ctx, 0, bytes); };
    Fetch(routed, served, job, NamesOf(tables), replies, WorkersOf(ctx));
  }

  const Askers askers_;
  const Servers servers_;
  const std::vector<bool> narrow_, keep_routes_;
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableFetch").Device(tf::DEVICE_CPU), FetchOp);

// The two ops that follow leave the exchanges to their caller, and are there for stored graphs.

REGISTER_OP("MxrecTableRoute")
    .Input("tables: N * resource")
    .Input("keys: N * int64")
    .Output("bytes: uint8")
    .Output("splits: int64")
    .Output("places: N * int64")
    .Attr("N: int >= 1")
    .Attr("pooled: list(bool)")
    .Attr("send_counts: list(int)")
    .Attr("ranks: int >= 1")
    .SetShapeFn(MessageShapes);

class RouteOp : public Kernel {
 public:
  explicit RouteOp(tf::OpKernelConstruction* ctx)
      : Kernel(ctx), askers_(ctx), ranks_(Attr<int>(ctx, "ranks")) {}

 private:
  void Run(tf::OpKernelContext* ctx) override {
    Route(askers_.Read(ctx, ranks_), ranks_, MessageOutputs(ctx), WorkersOf(ctx));
  }

  const Askers askers_;
  const int ranks_;
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableRoute").Device(tf::DEVICE_CPU), RouteOp);

REGISTER_OP("MxrecTableServe")
    .Input("request_bytes: uint8")
    .Input("request_splits: int64")
    .Input("defaults: float")
    .Input("tables: N * resource")
    .Output("bytes: uint8")
    .Output("splits: int64")
    .Attr("N: int >= 1")
    .Attr("anchored: list(bool)")
    .Attr("training: bool")
    .SetShapeFn(MessageShapes);

class ServeOp : public Kernel {
 public:
  explicit ServeOp(tf::OpKernelConstruction* ctx) : Kernel(ctx), servers_(ctx, *this) {}

 private:
  void Run(tf::OpKernelContext* ctx) override {
    Serve(servers_.Read(ctx), ReadMessages(ctx, 0), MessageOutputs(ctx), WorkersOf(ctx));
  }

  const Servers servers_;
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableServe").Device(tf::DEVICE_CPU), ServeOp);

}  // namespace
}  // namespace mxrec
