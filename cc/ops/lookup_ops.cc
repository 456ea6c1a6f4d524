// Looking features up in their tables, and recording the gradient. See cc/core/training/ledger.h.
#include "cc/core/kernels/kernels.h"
#include "cc/core/sharding/sharded_lookup.h"
#include "cc/ops/features.h"
#include "cc/ops/message_tensors.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"

namespace mxrec {
namespace {

absl::Status LookupShapes(InferenceContext* c) {
  std::vector<std::string> layouts;
  std::vector<int64_t> dims;
  std::vector<ShapeHandle> keys, offsets;
  bool joined;
  TF_RETURN_IF_ERROR(c->GetAttr("layouts", &layouts));
  TF_RETURN_IF_ERROR(c->GetAttr("dims", &dims));
  TF_RETURN_IF_ERROR(c->GetAttr("joined", &joined));
  TF_RETURN_IF_ERROR(c->input("keys", &keys));
  TF_RETURN_IF_ERROR(c->input("offsets", &offsets));
  for (int i = 0; i < c->num_outputs(); ++i) c->set_output(i, c->UnknownShape());
  c->set_output(c->num_outputs() - 1, c->Vector(keys.size()));
  ShapeHandle common = c->UnknownShape();
  int64_t width = 0;
  // The kernel refuses lists of unequal length.
  for (size_t i = 0, next = 0; i < std::min({keys.size(), layouts.size(), dims.size()}); ++i) {
    const bool divided =
        (layouts[i] == "starts" || layouts[i] == "splits") && next < offsets.size();
    ShapeHandle bags;
    TF_RETURN_IF_ERROR(
        InferBags(c, layouts[i], keys[i], divided ? offsets[next++] : c->UnknownShape(), bags));
    if (joined && c->Merge(common, bags, &bags).ok()) common = bags;
    width = (joined ? width : 0) + std::clamp<int64_t>(dims[i], 0, kMaxTableDim);
    TF_RETURN_IF_ERROR(c->Concatenate(bags, c->Vector(width), &bags));
    c->set_output(joined ? 0 : i, bags);
  }
  return absl::OkStatus();
}

// `anchors` are there to take the tickets as their gradients. A `remote` feature's rows are in
// `replies`, at its `places` (see cc/core/sharding/sharded_lookup.h). `rows`, `winners` and
// `gathered` are as in cc/ops/bag_call.h. `epochs` has each table's index version (see
// KeyGradient). `uses` is zeros; its gradient says which outputs had one. `training_if_recorded` is
// for a graph, which does not know when it is traced whether a gradient will be taken: it is, if
// anything reads `rows`.
REGISTER_OP("MxrecTableLookup")
    .MXREC_FEATURES.Input("anchors: anchors_count * float")
    .Input("defaults: float")
    .Input("places: places_count * int64")
    .Input("replies: uint8")
    .Output("out: outputs_count * float")
    .Output("rows: N * int32")
    .Output("winners: N * int32")
    .Output("gathered: weights_count * float")
    .Output("epochs: int64")
    .Output("uses: float")
    .Attr("places_count: int >= 0")
    .Attr("dims: list(int)")
    .Attr("pooled: list(bool)")
    .Attr("remote: list(bool)")
    .Attr("send_counts: list(int)")
    .Attr("training: bool")
    .Attr("keep_rows: bool")
    .Attr("keep_values: list(bool)")
    .Attr("training_if_recorded: bool = false")
    .SetShapeFn(LookupShapes);

class TableLookupOp : public Kernel {
 public:
  explicit TableLookupOp(tf::OpKernelConstruction* ctx)
      : Kernel(ctx),
        features_(ctx),
        pooled_(ListAttr<bool>(ctx, "pooled", features_.size())),
        remote_(ListAttr<bool>(ctx, "remote", features_.size())),
        keep_values_(ListAttr<bool>(ctx, "keep_values", features_.size())),
        send_counts_(ListAttr<int64_t>(ctx, "send_counts", features_.size())),
        training_(Attr<bool>(ctx, "training")),
        training_if_recorded_(Attr<bool>(ctx, "training_if_recorded")),
        keep_rows_(Attr<bool>(ctx, "keep_rows")) {
    OP_REQUIRES(ctx,
                std::count(remote_.begin(), remote_.end(), true) == Attr<int>(ctx, "places_count"),
                absl::InvalidArgumentError("Each remote feature needs its places."));
  }

 private:
  struct Job {
    LookupRequest request;
    PoolOutputs<float> outputs;
    Message<const uint8_t> places;
  };

  void Run(tf::OpKernelContext* ctx) override {
    const std::vector<Feature> features = features_.Read(ctx);
    const std::vector<Job> jobs = Plan(ctx, features);
    const int64_t count = features.size();
    int64_t* const index_versions = Output<int64_t>(ctx, ctx->num_outputs() - 2, {count});
    std::fill_n(Output<float>(ctx, ctx->num_outputs() - 1, {count}), count, 0);
    const Message<const uint8_t> replies = AsMessage(ctx->input(ctx->num_inputs() - 1));

    const auto look_up = [&](int64_t i, const Workers& workers) {
      const Table& table = features[i].table();
      if (features[i].anchor >= 0 && !features[i].resource->anchor.started()) {
        CheckUnwatched(ctx->input(anchors_ + features[i].anchor), table);
      }
      const auto& [request, outputs, places] = jobs[i];
      index_versions[i] = remote_[i]
                              ? PoolReplies(table, request, places, replies, outputs, workers)
                              : table.Lookup(request, outputs, workers);
    };
    WorkersOf(ctx).Share(
        count, [&](int64_t i) { return features[i].keys->NumElements(); }, look_up);
  }

  std::vector<Job> Plan(tf::OpKernelContext* ctx, const std::vector<Feature>& features) const {
    std::vector<const Table*> tables;
    const int count = features.size(), first_rows = features_.outputs();
    std::vector<bool> trained;
    for (int i = 0; i < count; ++i) {
      tables.push_back(&features[i].table());
      // No step reaches the table of a loaded SavedModel.
      const bool recorded = training_if_recorded_ && IsRead(ctx, first_rows + i) &&
                            features[i].resource->anchor.started();
      trained.push_back(features[i].anchor >= 0 && (training_ || recorded));
    }
    const std::vector<const float*> defaults = DefaultRows(ctx->input(defaults_), tables, trained);
    int next_gathered = first_rows + 2 * count, next_places = defaults_ + 1;
    std::vector<Job> jobs;
    float* out = nullptr;
    for (int i = 0; i < count; ++i) {
      const Feature& f = features[i];
      const int64_t dim = f.table().dim();
      if (f.column == 0) out = Output<float>(ctx, f.output, Shape(f.shape, {f.stride}));
      PoolOutputs<float> outputs{out != nullptr ? out + f.column : nullptr};
      outputs.stride = f.stride;
      outputs.rows = SideOutput<Row>(ctx, first_rows + i, keep_rows_, f.keys->shape());
      outputs.winners =
          SideOutput<int32_t>(ctx, first_rows + count + i,
                              keep_rows_ && f.reduction.mode == Mode::kMax, Shape(f.shape, {dim}));
      if (features_.weighted(i)) {
        outputs.gathered =
            SideOutput<float>(ctx, next_gathered++, keep_values_[i], Shape(f.keys->shape(), {dim}));
      }
      const bool before_update = f.anchor >= 0 && outputs.rows != nullptr;
      jobs.push_back(
          {{Data<int64_t>(*f.keys), f.reduction, pooled_[i], defaults[i], send_counts_[i],
            before_update},
           outputs,
           remote_[i] ? AsMessage(ctx->input(next_places++)) : Message<const uint8_t>()});
    }
    return jobs;
  }

  // The executor of small tf.data functions calls every output required.
  static bool IsRead(tf::OpKernelContext* ctx, int output) {
    return ctx->output_required(output) && ctx->executor_type() != "SINGLE_THREADED_EXECUTOR";
  }

  // The anchor of a loaded SavedModel has no watch. It stays zero unless something has taken
  // tickets for its true gradient.
  static void CheckUnwatched(const tf::Tensor& anchor, const Table& table) {
    const uint32_t* const bits = Data<uint32_t>(anchor);
    uint32_t any = 0;
    for (int64_t i = 0, size = anchor.NumElements(); i < size; ++i) any |= bits[i];
    if (any << 1 == 0) return;
    Fail(Error::Code::kFailedPrecondition, "Table '", table.name(),
         "' was loaded from a SavedModel, and no optimizer can train its rows there. Leave its "
         "anchor out of the variables that you train, or train a model saved as .keras.");
  }

  const Features features_;
  const std::vector<bool> pooled_, remote_, keep_values_;
  const std::vector<int64_t> send_counts_;
  const bool training_, training_if_recorded_, keep_rows_;
  const int anchors_ = InputStart(*this, "anchors"), defaults_ = InputStart(*this, "defaults");
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableLookup").Device(tf::DEVICE_CPU), TableLookupOp);

// Passes on one of a lookup's `features` outputs. Its gradient marks that feature in `uses`.
REGISTER_OP("MxrecNoteUse")
    .Input("value: float")
    .Input("uses: float")
    .Output("out: float")
    .Attr("feature: int >= 0")
    .Attr("features: int >= 1")
    .SetShapeFn(tf::shape_inference::UnchangedShape);

class NoteUseOp : public Kernel {
  using Kernel::Kernel;
  bool IsExpensive() override { return false; }
  void Run(tf::OpKernelContext* ctx) override { ctx->set_output(0, ctx->input(0)); }
};
REGISTER_KERNEL_BUILDER(Name("MxrecNoteUse").Device(tf::DEVICE_CPU), NoteUseOp);

// The gradient of MxrecTableLookup with respect to its anchors. It records each feature's gradient
// in its table's ledger, and changes no row. A feature whose entry in `used` is 0 has no gradient,
// and gets a ticket of zeros.
REGISTER_OP("MxrecTablePark")
    .MXREC_FEATURES.Input("upstream: outputs_count * float")
    .Input("rows: N * int32")
    .Input("winners: N * int32")
    .Input("epochs: int64")
    .Input("used: float")
    .Output("tickets: anchors_count * float")
    .SetShapeFn([](InferenceContext* c) {
      for (int i = 0; i < c->num_outputs(); ++i) c->set_output(i, c->Vector(kTicketSize));
      return absl::OkStatus();
    });

class RecordGradientOp : public Kernel {
 public:
  explicit RecordGradientOp(tf::OpKernelConstruction* ctx) : Kernel(ctx), features_(ctx) {}

 private:
  void Run(tf::OpKernelContext* ctx) override {
    const std::vector<Feature> features = features_.Read(ctx);
    const int count = features.size();
    const tf::Tensor &index_versions = ctx->input(rows_ + 2 * count),
                     &used = ctx->input(rows_ + 2 * count + 1);
    RequireShape(index_versions, {count}, "epochs");
    RequireShape(used, {count}, "used");
    // Holding a reference also keeps TensorFlow from reusing a buffer in place. The handles are
    // left out, or a table would keep itself alive.
    const auto inputs = std::make_shared<std::vector<tf::Tensor>>();
    int64_t bytes = 0;
    for (int i = count; i < ctx->num_inputs(); ++i)
      bytes += inputs->emplace_back(ctx->input(i)).TotalBytes();
    int recorded = 0;
    for (int i = 0; i < count; ++i)
      recorded += features[i].anchor >= 0 && Data<float>(used)[i] != 0;
    const std::vector<float> largest = Largest(ctx);

    for (int i = 0; i < count; ++i) {
      const Feature& f = features[i];
      if (f.anchor < 0) continue;
      float* const ticket = Output<float>(ctx, f.anchor, {kTicketSize});
      if (Data<float>(used)[i] == 0) {
        std::fill_n(ticket, kTicketSize, 0);
        continue;
      }
      KeyGradient gradient{Gradient(ctx, f, i), Data<int64_t>(*f.keys),
                           Data<uint64_t>(index_versions)[i], f.times, f.latest};
      gradient.gradient.most_upstream = largest[f.output];
      f.resource->ledger.Record(gradient, inputs, bytes / recorded, ticket);
    }
  }

  BagGradient<float> Gradient(tf::OpKernelContext* ctx, const Feature& f, int i) const {
    const tf::Tensor &upstream = ctx->input(upstream_ + f.output), &rows = ctx->input(rows_ + i);
    const tf::Tensor& winners = ctx->input(rows_ + features_.size() + i);
    const bool max = f.reduction.mode == Mode::kMax;
    RequireShape(upstream, Shape(f.shape, {f.stride}), "The upstream gradient");
    RequireShape(rows, f.keys->shape(), "rows");
    if (max) RequireShape(winners, Shape(f.shape, {f.table().dim()}), "winners");
    const float* const start =
        upstream.NumElements() > 0 ? Data<float>(upstream) + f.column : nullptr;
    return {f.reduction, Data<Row>(rows), max ? Data<int32_t>(winners) : nullptr, start,
            1,           f.stride};
  }

  // The largest magnitude in each upstream gradient. It is infinite where there is a NaN.
  std::vector<float> Largest(tf::OpKernelContext* ctx) const {
    constexpr int64_t kGrain = 1 << 16;
    std::vector<std::pair<int, int64_t>> parts;  // an output, and where the part starts in it
    for (int i = 0; i < features_.outputs(); ++i) {
      const int64_t size = ctx->input(upstream_ + i).NumElements();
      for (int64_t begin = 0; begin < size; begin += kGrain) parts.emplace_back(i, begin);
    }
    std::vector<float> found(parts.size()), largest(features_.outputs());
    WorkersOf(ctx).ForRanges(parts.size(), 4, [&](int64_t first, int64_t end) {
      for (int64_t p = first; p < end; ++p) {
        const auto [output, begin] = parts[p];
        const tf::Tensor& upstream = ctx->input(upstream_ + output);
        found[p] = ActiveKernels().largest(Data<float>(upstream) + begin,
                                           std::min(kGrain, upstream.NumElements() - begin));
      }
    });
    for (size_t p = 0; p < parts.size(); ++p) {
      float& most = largest[parts[p].first];
      most = std::isnan(found[p]) ? INFINITY : std::max(most, found[p]);
    }
    return largest;
  }

  const Features features_;
  const int upstream_ = InputStart(*this, "upstream"), rows_ = InputStart(*this, "rows");
};
REGISTER_KERNEL_BUILDER(Name("MxrecTablePark").Device(tf::DEVICE_CPU), RecordGradientOp);

}  // namespace
}  // namespace mxrec
