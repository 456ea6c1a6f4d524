#include "cc/ops/bag_call.h"

namespace mxrec {

absl::Status InferBags(InferenceContext* c, const std::string& layout, ShapeHandle ids,
                       ShapeHandle offsets, ShapeHandle& bags) {
  bags = ids;
  if (layout == "starts" || layout == "splits") {
    TF_RETURN_IF_ERROR(c->WithRank(bags, 1, &bags));
    TF_RETURN_IF_ERROR(c->WithRank(offsets, 1, &bags));
    // Empty splits are bad values, which the kernel words better.
    const int64_t size = c->Value(c->Dim(bags, 0));
    if (layout == "splits") bags = c->Vector(size > 0 ? size - 1 : InferenceContext::kUnknownDim);
  } else if (layout == "last_axis" && c->Rank(bags) > 1) {
    TF_RETURN_IF_ERROR(c->Subshape(bags, 0, -1, &bags));
  }
  return absl::OkStatus();
}

absl::Status ForwardShapes(InferenceContext* c, int ids_input, int offsets_input,
                           tf::shape_inference::DimensionHandle dim) {
  std::string layout;
  TF_RETURN_IF_ERROR(c->GetAttr("layout", &layout));
  ShapeHandle bags;
  TF_RETURN_IF_ERROR(InferBags(c, layout, c->input(ids_input), c->input(offsets_input), bags));
  TF_RETURN_IF_ERROR(c->Concatenate(bags, c->Vector(dim), &bags));
  c->set_output(kOut, bags);
  for (const int output : {kRows, kWinners, kGathered}) c->set_output(output, c->UnknownShape());
  return absl::OkStatus();
}

BagCall::BagCall(tf::OpKernelConstruction* ctx)
    : BagCall(ctx, Attr<std::string>(ctx, "layout"), Attr<std::string>(ctx, "mode"),
              Attr<bool>(ctx, "weighted")) {}

BagCall::BagCall(tf::OpKernelConstruction* ctx, const std::string& layout, const std::string& mode,
                 bool weighted)
    : weighted_(weighted) {
  layout_ = layout == "each"        ? Layout::kEach
            : layout == "last_axis" ? Layout::kLastAxis
            : layout == "starts"    ? Layout::kStarts
                                    : Layout::kSplits;
  mode_ = mode == "sum"     ? Mode::kSum
          : mode == "mean"  ? Mode::kMean
          : mode == "sqrtn" ? Mode::kSqrtn
                            : Mode::kMax;
  OP_REQUIRES(ctx, !(weighted_ && is_max()), absl::InvalidArgumentError("max takes no weights."));
}

BagShape BagCall::Divide(const tf::Tensor& ids, const tf::Tensor& offsets) const {
  if (layout_ == Layout::kEach || (layout_ == Layout::kLastAxis && ids.dims() <= 1)) {
    return {Bags::OfWidth(ids.NumElements(), 1), ids.shape()};
  }
  if (layout_ == Layout::kLastAxis) {
    tf::TensorShape shape;
    for (int axis = 0; axis + 1 < ids.dims(); ++axis) shape = Shape(shape, {ids.dim_size(axis)});
    return {Bags::OfWidth(shape.num_elements(), ids.dim_size(ids.dims() - 1)), shape};
  }
  if (ids.dims() != 1 || offsets.dims() != 1) {
    FailInvalid("With offsets, indices and offsets must both be 1-D, but have shapes ",
                ids.shape().DebugString(), " and ", offsets.shape().DebugString(), ".");
  }
  const Bags bags = Bags::FromOffsets(Data<int64_t>(offsets), offsets.NumElements(),
                                      ids.NumElements(), layout_ == Layout::kSplits);
  return {bags, {bags.count()}};
}

}  // namespace mxrec
