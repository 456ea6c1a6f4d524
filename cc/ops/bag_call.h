// The attributes, inputs and outputs that describe bags in every op that reduces them or takes
// their gradient.
#pragma once

#include "cc/core/bags/bag_gradient.h"
#include "cc/core/pooling/pool.h"
#include "cc/ops/kernel.h"

namespace mxrec {

// layout  each: every id is a bag. last_axis: the ids' last axis is a bag, unless it is the only
//         one. starts, splits: `offsets` divides 1-D ids, without or with a final entry.
// The `offsets` and `weights` inputs are read only where `layout` and `weighted` call for them.
inline constexpr char kLayoutAttr[] = "layout: {'each', 'last_axis', 'starts', 'splits'}";
inline constexpr char kModeAttr[] = "mode: {'sum', 'mean', 'sqrtn', 'max'}";
inline constexpr char kWeightedAttr[] = "weighted: bool";

// A forward op's first four outputs are those of PoolOutputs, in order. The last three are empty
// unless the attribute `keep_rows` (for `gathered`, `keep_values`) is set and something reads them.
enum ForwardOutput { kOut, kRows, kWinners, kGathered };

// The shape of the output, less its last axis. `offsets` is read only where the layout has any.
absl::Status InferBags(InferenceContext* c, const std::string& layout, ShapeHandle ids,
                       ShapeHandle offsets, ShapeHandle& bags);

// Sets the shapes of those four outputs.
absl::Status ForwardShapes(InferenceContext* c, int ids_input, int offsets_input,
                           tf::shape_inference::DimensionHandle dim);

struct BagShape {
  Bags bags;
  tf::TensorShape shape;  // of the output, less its last axis
};

class BagCall {
 public:
  explicit BagCall(tf::OpKernelConstruction* ctx);
  BagCall(tf::OpKernelConstruction* ctx, const std::string& layout, const std::string& mode,
          bool weighted);

  // The views that these return borrow the tensors.
  BagShape Divide(const tf::Tensor& ids, const tf::Tensor& offsets) const;

  template <class A>
  Reduction<A> Reduce(const Bags& bags, const tf::Tensor& ids, const tf::Tensor& weights) const {
    if (weighted_) RequireShape(weights, ids.shape(), "The weights, like the ids,");
    return {bags, mode_, weighted_ ? Data<A>(weights) : nullptr};
  }

  // `inputs` are upstream, rows, offsets, weights and, under mode max, winners.
  template <class A>
  BagGradient<A> Gradient(const tf::Tensor* inputs, int64_t dim) const {
    const tf::Tensor &upstream = inputs[0], &rows = inputs[1];
    const auto [bags, shape] = Divide(rows, inputs[2]);
    RequireShape(upstream, Shape(shape, {dim}), "The upstream gradient");
    if (is_max()) RequireShape(inputs[4], upstream.shape(), "winners");
    return {Reduce<A>(bags, rows, inputs[3]), Data<Row>(rows),
            is_max() ? Data<int32_t>(inputs[4]) : nullptr, Data<A>(upstream)};
  }

  bool is_max() const { return mode_ == Mode::kMax; }
  bool takes_offsets() const { return layout_ == Layout::kStarts || layout_ == Layout::kSplits; }
  bool weighted() const { return weighted_; }

 private:
  enum class Layout { kEach, kLastAxis, kStarts, kSplits };
  Layout layout_;
  Mode mode_;
  bool weighted_;
};

// Null, and an empty tensor, unless the output is `kept` and something reads it.
template <class T>
T* SideOutput(tf::OpKernelContext* ctx, int output, bool kept, const tf::TensorShape& shape) {
  if (kept && ctx->output_required(output)) return Output<T>(ctx, output, shape);
  Output<T>(ctx, output, {0});
  return nullptr;
}

class ForwardCall : public BagCall {
 public:
  explicit ForwardCall(tf::OpKernelConstruction* ctx)
      : BagCall(ctx),
        keep_rows_(Attr<bool>(ctx, "keep_rows")),
        keep_values_(Attr<bool>(ctx, "keep_values")) {}

  template <class A>
  PoolOutputs<A> Allocate(tf::OpKernelContext* ctx, const tf::Tensor& ids,
                          const tf::TensorShape& bags, int64_t dim) const {
    const tf::TensorShape out = Shape(bags, {dim});
    return {Output<A>(ctx, kOut, out), SideOutput<Row>(ctx, kRows, keep_rows_, ids.shape()),
            SideOutput<int32_t>(ctx, kWinners, keep_rows_ && is_max(), out),
            SideOutput<A>(ctx, kGathered, keep_values_, Shape(ids.shape(), {dim}))};
  }

 private:
  bool keep_rows_, keep_values_;
};

}  // namespace mxrec
