// Finding the rows of sharded tables on their owners. See cc/core/sharding/sharded_lookup.h.
#include "cc/core/sharding/key_partition.h"
#include "cc/core/sharding/sharded_lookup.h"
#include "cc/ops/features.h"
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
      : Kernel(ctx),
        count_(Attr<int>(ctx, "N")),
        ranks_(Attr<int>(ctx, "ranks")),
        pooled_(ListAttr<bool>(ctx, "pooled", count_)),
        send_counts_(ListAttr<int64_t>(ctx, "send_counts", count_)) {}

 private:
  void Run(tf::OpKernelContext* ctx) override {
    std::vector<RoutedFeature> features;
    for (int i = 0; i < count_; ++i) {
      const tf::Tensor& keys = ctx->input(count_ + i);
      features.push_back({&TableAt(ctx, i).table, Data<int64_t>(keys),
                          CheckedIdCount(keys.NumElements()), pooled_[i], send_counts_[i],
                          Output<int64_t>(ctx, 2 + i, keys.shape())});
    }
    WriteMessages(ctx, [&](const AllocateBytes& allocate) {
      return Route(features, ranks_, allocate, WorkersOf(ctx));
    });
  }

  const int count_, ranks_;
  const std::vector<bool> pooled_;
  const std::vector<int64_t> send_counts_;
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
  explicit ServeOp(tf::OpKernelConstruction* ctx)
      : Kernel(ctx),
        anchored_(ListAttr<bool>(ctx, "anchored", Attr<int>(ctx, "N"))),
        training_(Attr<bool>(ctx, "training")) {}

 private:
  void Run(tf::OpKernelContext* ctx) override {
    std::vector<const Table*> tables;
    for (int i = 3; i < ctx->num_inputs(); ++i) tables.push_back(&TableAt(ctx, i).table);
    const std::vector<bool> trained = training_ ? anchored_ : std::vector<bool>(tables.size());
    const std::vector<const float*> defaults = DefaultRows(ctx->input(2), tables, trained);
    std::vector<ServedFeature> features;
    for (size_t i = 0; i < tables.size(); ++i) {
      features.push_back({tables[i], defaults[i], trained[i]});
    }
    WriteMessages(ctx, [&](const AllocateBytes& allocate) {
      return Serve(features, ReadMessages(ctx, 0), allocate, WorkersOf(ctx));
    });
  }

  const std::vector<bool> anchored_;
  const bool training_;
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableServe").Device(tf::DEVICE_CPU), ServeOp);

}  // namespace
}  // namespace mxrec
