#include "cc/ops/features.h"

namespace mxrec {

std::vector<const float*> DefaultRows(const tf::Tensor& defaults,
                                      const std::vector<const Table*>& tables,
                                      const std::vector<bool>& trained) {
  int64_t floats = 0;
  for (const Table* const table : tables) floats += table->dim();
  RequireShape(defaults, {floats}, "The default values");
  std::vector<const float*> rows;
  const float* row = Data<float>(defaults);
  for (const Table* const table : tables) {
    const bool initial = trained[rows.size()] && table->options().access_threshold == 0;
    rows.push_back(initial ? nullptr : row);
    row += table->dim();
  }
  return rows;
}

Features::Features(tf::OpKernelConstruction* ctx)
    : size_(Attr<int>(ctx, "N")), joined_(Attr<bool>(ctx, "joined")) {
  const auto layouts = ListAttr<std::string>(ctx, "layouts", size_);
  const auto modes = ListAttr<std::string>(ctx, "modes", size_);
  const auto weighted = ListAttr<bool>(ctx, "weighted", size_);
  const auto timed = ListAttr<bool>(ctx, "timed", size_);
  const auto anchored = ListAttr<bool>(ctx, "anchored", size_);
  const int first_weights = 2 * size_ + Attr<int>(ctx, "offsets_count");
  const int first_times = first_weights + Attr<int>(ctx, "weights_count");
  int offsets = 2 * size_, weights = first_weights, times = first_times, anchors = 0;
  const auto take = [](int& next, int count) { return count ? (next += count) - count : -1; };
  for (int i = 0; i < size_; ++i) {
    const BagCall call(ctx, layouts[i], modes[i], weighted[i]);
    inputs_.push_back({call, take(offsets, call.takes_offsets()), take(weights, weighted[i]),
                       take(times, 2 * timed[i]), take(anchors, anchored[i])});
  }
  OP_REQUIRES(ctx,
              offsets == first_weights && weights == first_times &&
                  times == first_times + Attr<int>(ctx, "times_count") &&
                  anchors == Attr<int>(ctx, "anchors_count") &&
                  outputs() == Attr<int>(ctx, "outputs_count"),
              absl::InvalidArgumentError("The features' attributes do not match their tensors."));
}

std::vector<Feature> Features::Read(tf::OpKernelContext* ctx) const {
  std::vector<Feature> features;
  int64_t width = 0;
  for (int i = 0; i < size_; ++i) {
    const Inputs& inputs = inputs_[i];
    const tf::Tensor& keys = ctx->input(size_ + i);
    const auto optional = [&](int input) -> auto& { return input < 0 ? keys : ctx->input(input); };
    const auto [bags, shape] = inputs.call.Divide(keys, optional(inputs.offsets));
    Feature& feature = features.emplace_back(Feature{
        &TableAt(ctx, i), &keys, inputs.call.Reduce<float>(bags, keys, optional(inputs.weights)),
        nullptr, kNoTimestamp, inputs.anchor, joined_ ? 0 : i, shape, joined_ ? width : 0, 0});
    width += feature.stride = feature.table().dim();
    if (inputs.times >= 0) {
      RequireShape(ctx->input(inputs.times), keys.shape(), "The times, like the ids,");
      feature.times = Data<int64_t>(ctx->input(inputs.times));
      feature.latest = Scalar<int64_t>(ctx, inputs.times + 1, "The latest time");
    }
    if (joined_ && shape != features[0].shape) {
      FailInvalid("Features can be concatenated only if their shapes agree but for the last axis. ",
                  "Table '", features[0].table().name(), "' gives ",
                  features[0].shape.DebugString(), " rows, and table '", feature.table().name(),
                  "' ", shape.DebugString(), ".");
    }
  }
  for (int i = 0; joined_ && i < size_; ++i) features[i].stride = width;
  return features;
}

}  // namespace mxrec
