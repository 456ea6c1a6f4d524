// Bag reduction over an ordinary matrix, and the ops that read its side outputs.
#include "cc/core/pooling/pool_gradient.h"
#include "cc/ops/matrix_bag_kernels.h"
#include "tensorflow/core/framework/op.h"

namespace mxrec {
namespace {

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
        const auto* const variable = c->input_handle_shapes_and_types(0);
        weight =
            variable != nullptr && !variable->empty() ? variable->front().shape : c->UnknownShape();
      }
      TF_RETURN_IF_ERROR(c->WithRank(weight, 2, &weight));
      c->set_output(4, c->Vector(2));
      return ForwardShapes(c, 1, 2, c->Dim(weight, 1));
    });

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

class Cpu {
 public:
  explicit Cpu(tf::OpKernelContext* ctx) : workers_(WorkersOf(ctx)) {}

  template <class... Arguments>
  void PoolMatrix(const Arguments&... arguments) const {
    mxrec::PoolMatrix(arguments..., workers_);
  }
  template <class... Arguments>
  void MatrixGradient(const Arguments&... arguments) const {
    mxrec::MatrixGradient(arguments..., workers_);
  }
  template <class... Arguments>
  void WeightsGradient(const Arguments&... arguments) const {
    mxrec::WeightsGradient(arguments..., workers_);
  }
  template <class... Arguments>
  void DescribeBags(const Arguments&... arguments) const {
    mxrec::DescribeBags(arguments...);
  }

 private:
  const Workers workers_;
};

#define REGISTER_SUMS_IN(A)                                                                       \
  REGISTER_KERNEL_BUILDER(Name("MxrecBag").Device(tf::DEVICE_CPU).TypeConstraint<A>("A"),         \
                          BagOp<Cpu, A>);                                                         \
  REGISTER_KERNEL_BUILDER(Name("MxrecBagGradient").Device(tf::DEVICE_CPU).TypeConstraint<A>("A"), \
                          BagGradientOp<Cpu, A>);                                                 \
  REGISTER_KERNEL_BUILDER(                                                                        \
      Name("MxrecBagWeightsGradient").Device(tf::DEVICE_CPU).TypeConstraint<A>("A"),              \
      BagWeightsGradientOp<Cpu, A>)
REGISTER_SUMS_IN(float);
REGISTER_SUMS_IN(double);
REGISTER_KERNEL_BUILDER(Name("MxrecDescribeBags").Device(tf::DEVICE_CPU), DescribeBagsOp<Cpu>);

}  // namespace
}  // namespace mxrec
