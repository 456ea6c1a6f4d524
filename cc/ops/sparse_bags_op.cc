#include "cc/core/bags/sparse_bags.h"
#include "cc/ops/kernel.h"
#include "tensorflow/core/framework/op.h"

namespace mxrec {
namespace {

// Divides a sparse tensor's entries into bags, one for each place in its first `bag_axes` axes.
// `order` lists the entries in the order that `splits` refers to.
REGISTER_OP("MxrecSparseBags")
    .Input("indices: int64")
    .Input("dense_shape: int64")
    .Output("splits: int64")
    .Output("order: int64")
    .Attr("bag_axes: int >= 0")
    .SetShapeFn([](InferenceContext* c) {
      ShapeHandle indices;
      TF_RETURN_IF_ERROR(c->WithRank(c->input(0), 2, &indices));
      c->set_output(0, c->UnknownShapeOfRank(1));
      c->set_output(1, c->Vector(c->Dim(indices, 0)));
      return absl::OkStatus();
    });

class SparseBagsOp : public Kernel {
 public:
  explicit SparseBagsOp(tf::OpKernelConstruction* ctx)
      : Kernel(ctx), bag_axes_(Attr<int>(ctx, "bag_axes")) {}

 private:
  void Run(tf::OpKernelContext* ctx) override {
    const tf::Tensor &indices = ctx->input(0), &shape = ctx->input(1);
    if (indices.dims() != 2 || indices.dim_size(1) < std::max(bag_axes_, 1)) {
      FailInvalid("Sparse ids need indices of shape [entries, rank], but got ",
                  indices.shape().DebugString(), ".");
    }
    const int64_t count = indices.dim_size(0), rank = indices.dim_size(1);
    RequireShape(shape, {rank}, "dense_shape");
    const int64_t bags = CountSparseBags(Data<int64_t>(shape), bag_axes_);
    SortIntoBags(Data<int64_t>(indices), count, Data<int64_t>(shape), rank, bag_axes_,
                 Output<int64_t>(ctx, 0, {bags + 1}), Output<int64_t>(ctx, 1, {count}));
  }

  const int bag_axes_;
};
REGISTER_KERNEL_BUILDER(Name("MxrecSparseBags").Device(tf::DEVICE_CPU), SparseBagsOp);

}  // namespace
}  // namespace mxrec
