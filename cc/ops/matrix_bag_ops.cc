// Bag reduction over an ordinary matrix, and the ops that read its side outputs.
#include "cc/core/matrix_bag.h"
#include "cc/ops/bag_call.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"

namespace mxrec {
namespace {

int CheckedDim(int64_t dim) {
  if (dim > kMaxIds)
    FailInvalid("Rows have ", dim, " values, but at most ", kMaxIds, " can be read.");
  return dim;
}

int LastDim(const tf::Tensor& upstream) {
  if (upstream.dims() == 0) FailInvalid("The upstream gradient must not be a scalar.");
  return CheckedDim(upstream.dim_size(upstream.dims() - 1));
}

// `weight` is a matrix, or a variable's handle: reading a variable first would copy it once any
// sparse op has used it. `padding_idx` holds one index or none.
REGISTER_OP("MxrecBag")
    .Input("weight: Tweight")
    .Input("indices: Tindices")
    .Input("offsets: int64")
    .Input("weights: A")
    .Output("out: A")
    .Output("rows: int32")
    .Output("winners: int32")
    .Output("gathered: A")
    .Output("weight_shape: int64")
    .Attr("Tweight: {float, double, half, bfloat16, resource}")
    .Attr("Tindices: {int32, int64}")
    .Attr("A: {float, double}")
    .Attr(kLayoutAttr)
    .Attr(kModeAttr)
    .Attr(kWeightedAttr)
    .Attr("keep_rows: bool")
    .Attr("keep_values: bool")
    .Attr("padding_idx: list(int)")
    .Attr("scale_grad_by_freq: bool")
    .Attr("sparse: bool")
    .Attr("dtype: type")
    .SetShapeFn([](InferenceContext* c) {
      tf::DataType type;
      TF_RETURN_IF_ERROR(c->GetAttr("Tweight", &type));
      ShapeHandle weight = c->input(0);
      if (type == tf::DT_RESOURCE) {
        const auto* const held = c->input_handle_shapes_and_types(0);
        weight = held != nullptr && !held->empty() ? held->front().shape : c->UnknownShape();
      }
      TF_RETURN_IF_ERROR(c->WithRank(weight, 2, &weight));
      c->set_output(4, c->Vector(2));
      return ForwardShapes(c, 1, 2, c->Dim(weight, 1));
    });

class BagOp : public Kernel {
 public:
  explicit BagOp(tf::OpKernelConstruction* ctx)
      : Kernel(ctx), call_(ctx), padding_idx_(Attr<std::vector<int64_t>>(ctx, "padding_idx")) {}

 private:
  void Run(tf::OpKernelContext* ctx) override {
    if (ctx->input_dtype(0) != tf::DT_RESOURCE) return RunOn(ctx, ctx->input(0));
    RequireShape(ctx->input(0), {}, "The variable's handle");
    tf::core::RefCountPtr<tf::Var> variable;
    Check(tf::LookupResource(ctx, *Data<tf::ResourceHandle>(ctx->input(0)), &variable));
    const tf::tf_shared_lock lock(*variable->mu());
    RunOn(ctx, *variable->tensor());
  }

  void RunOn(tf::OpKernelContext* ctx, const tf::Tensor& weight) const {
    if (weight.dims() != 2 || !weight.IsInitialized()) {
      FailInvalid("weight must be a 2-D matrix, but has shape ", weight.shape().DebugString(), ".");
    }
    const bool doubles = ctx->input_dtype(3) == tf::DT_DOUBLE;
    if (weight.dtype() == tf::DT_DOUBLE && doubles) return Reduce<double>(ctx, weight);
    if (weight.dtype() == tf::DT_FLOAT && !doubles) return Reduce<float>(ctx, weight);
    if (weight.dtype() == tf::DT_HALF && !doubles) return Reduce<Half>(ctx, weight);
    if (weight.dtype() == tf::DT_BFLOAT16 && !doubles) return Reduce<BFloat16>(ctx, weight);
    FailInvalid("A weight of type ", tf::DataTypeString(weight.dtype()), " cannot be summed in ",
                tf::DataTypeString(ctx->input_dtype(3)), ".");
  }

  template <class T>
  void Reduce(tf::OpKernelContext* ctx, const tf::Tensor& weight) const {
    using A = Accumulator<T>;
    const tf::Tensor& indices = ctx->input(1);
    const Matrix<T> matrix{Data<T>(weight), weight.dim_size(0), CheckedDim(weight.dim_size(1))};
    const int64_t padding = Padding(matrix.rows);
    const auto [bags, shape] = call_.Divide(indices, ctx->input(2));
    const Reduction<A> reduction = call_.Reduce<A>(bags, indices, ctx->input(3));
    const PoolOutputs<A> outputs = call_.Allocate<A>(ctx, indices, shape, matrix.dim);
    int64_t* const weight_shape = Output<int64_t>(ctx, 4, {2});
    weight_shape[0] = matrix.rows;
    weight_shape[1] = matrix.dim;
    if (indices.dtype() == tf::DT_INT32) {
      PoolMatrix(matrix, Data<int32_t>(indices), padding, reduction, outputs, WorkersOf(ctx));
    } else {
      PoolMatrix(matrix, Data<int64_t>(indices), padding, reduction, outputs, WorkersOf(ctx));
    }
  }

  int64_t Padding(int64_t rows) const {
    if (padding_idx_.empty()) return -1;
    const int64_t index = padding_idx_[0];
    if (index < -rows || index >= rows) {
      FailInvalid("padding_idx is ", index, ", but must be in [", -rows, ", ", rows, ").");
    }
    return index < 0 ? index + rows : index;
  }

  const ForwardCall call_;
  const std::vector<int64_t> padding_idx_;
};
REGISTER_KERNEL_BUILDER(Name("MxrecBag").Device(tf::DEVICE_CPU), BagOp);

// The gradient of MxrecBag's matrix, as slices with distinct indices.
REGISTER_OP("MxrecBagGradient")
    .Input("upstream: A")
    .Input("rows: int32")
    .Input("offsets: int64")
    .Input("weights: A")
    .Input("winners: int32")
    .Input("weight_shape: int64")
    .Output("indices: int64")
    .Output("values: A")
    .Attr("A: {float, double}")
    .Attr(kLayoutAttr)
    .Attr(kModeAttr)
    .Attr(kWeightedAttr)
    .Attr("scale_grad_by_freq: bool")
    .SetShapeFn([](InferenceContext* c) {
      ShapeHandle upstream;
      TF_RETURN_IF_ERROR(c->WithRankAtLeast(c->input(0), 1, &upstream));
      const auto count = c->UnknownDim();
      c->set_output(0, c->Vector(count));
      c->set_output(1, c->Matrix(count, c->Dim(upstream, -1)));
      return absl::OkStatus();
    });

template <class A>
class BagGradientOp : public Kernel {
 public:
  explicit BagGradientOp(tf::OpKernelConstruction* ctx)
      : Kernel(ctx), call_(ctx), by_frequency_(Attr<bool>(ctx, "scale_grad_by_freq")) {}

 private:
  void Run(tf::OpKernelContext* ctx) override {
    const tf::Tensor inputs[] = {ctx->input(0), ctx->input(1), ctx->input(2), ctx->input(3),
                                 ctx->input(4)};
    RequireShape(ctx->input(5), {2}, "weight_shape");
    const int64_t rows = std::clamp<int64_t>(*Data<int64_t>(ctx->input(5)), 0, kMaxRows);
    const int dim = LastDim(inputs[0]);
    const auto allocate = [&](int64_t count) {
      return RowSlices<A>{Output<int64_t>(ctx, 0, {count}), Output<A>(ctx, 1, {count, dim})};
    };
    MatrixGradient<A>(call_.Gradient<A>(inputs, dim), rows, dim, by_frequency_, allocate,
                      WorkersOf(ctx));
  }

  const BagCall call_;
  const bool by_frequency_;
};

// The gradient of the per-id weights, of MxrecBag and MxrecTableLookup alike.
REGISTER_OP("MxrecBagWeightsGradient")
    .Input("upstream: A")
    .Input("rows: int32")
    .Input("offsets: int64")
    .Input("weights: A")
    .Input("gathered: A")
    .Output("gradient: A")
    .Attr("A: {float, double}")
    .Attr(kLayoutAttr)
    .Attr(kModeAttr)
    .Attr(kWeightedAttr)
    .SetShapeFn([](InferenceContext* c) {
      c->set_output(0, c->input(3));
      return absl::OkStatus();
    });

template <class A>
class BagWeightsGradientOp : public Kernel {
 public:
  explicit BagWeightsGradientOp(tf::OpKernelConstruction* ctx) : Kernel(ctx), call_(ctx) {}

 private:
  void Run(tf::OpKernelContext* ctx) override {
    if (!call_.weighted()) FailInvalid("An unweighted lookup has no gradient of weights.");
    const tf::Tensor inputs[] = {ctx->input(0), ctx->input(1), ctx->input(2), ctx->input(3), {}};
    const int dim = LastDim(inputs[0]);
    RequireShape(ctx->input(4), Shape(inputs[1].shape(), {dim}), "gathered");
    const BagGradient<A> gradient = call_.Gradient<A>(inputs, dim);
    WeightsGradient(gradient, Data<A>(ctx->input(4)), dim, Output<A>(ctx, 0, inputs[1].shape()),
                    WorkersOf(ctx));
  }

  const BagCall call_;
};

REGISTER_KERNEL_BUILDER(Name("MxrecBagGradient").Device(tf::DEVICE_CPU).TypeConstraint<float>("A"),
                        BagGradientOp<float>);
REGISTER_KERNEL_BUILDER(Name("MxrecBagGradient").Device(tf::DEVICE_CPU).TypeConstraint<double>("A"),
                        BagGradientOp<double>);
REGISTER_KERNEL_BUILDER(
    Name("MxrecBagWeightsGradient").Device(tf::DEVICE_CPU).TypeConstraint<float>("A"),
    BagWeightsGradientOp<float>);
REGISTER_KERNEL_BUILDER(
    Name("MxrecBagWeightsGradient").Device(tf::DEVICE_CPU).TypeConstraint<double>("A"),
    BagWeightsGradientOp<double>);

// The side outputs of embedding_bag_with_indices.
REGISTER_OP("MxrecDescribeBags")
    .Input("rows: int32")
    .Input("offsets: int64")
    .Input("winners: int32")
    .Input("weight_shape: int64")
    .Output("offset2bag: int64")
    .Output("bag_size: int64")
    .Output("max_indices: int64")
    .Attr(kLayoutAttr)
    .Attr(kModeAttr)
    .Attr("weighted: bool = false")
    .SetShapeFn([](InferenceContext* c) {
      c->set_output(0, c->UnknownShapeOfRank(1));
      c->set_output(1, c->UnknownShapeOfRank(1));
      c->set_output(2, c->UnknownShapeOfRank(2));
      return absl::OkStatus();
    });

class DescribeBagsOp : public Kernel {
 public:
  explicit DescribeBagsOp(tf::OpKernelConstruction* ctx) : Kernel(ctx), call_(ctx) {}

 private:
  void Run(tf::OpKernelContext* ctx) override {
    const tf::Tensor &rows = ctx->input(0), &winners = ctx->input(2);
    const Bags bags = call_.Divide(rows, ctx->input(1)).bags;
    RequireShape(ctx->input(3), {2}, "weight_shape");
    const int64_t dim = Data<int64_t>(ctx->input(3))[1];
    const tf::TensorShape maxima = Shape({}, {call_.is_max() ? bags.count() : 0, dim});
    if (call_.is_max()) RequireShape(winners, maxima, "winners");
    DescribeBags(bags, Data<Row>(rows), call_.is_max() ? Data<int32_t>(winners) : nullptr,
                 CheckedDim(dim), Output<int64_t>(ctx, 0, {bags.ids()}),
                 Output<int64_t>(ctx, 1, {bags.count()}), Output<int64_t>(ctx, 2, maxima));
  }

  const BagCall call_;
};
REGISTER_KERNEL_BUILDER(Name("MxrecDescribeBags").Device(tf::DEVICE_CPU), DescribeBagsOp);

}  // namespace
}  // namespace mxrec
