// The kernels of the ops in lookup_ops.cc, for any device. On a GPU they touch no key, weight,
// output or gradient themselves, but hand those to the tables there.
#pragma once

#include "cc/core/kernels/kernels.h"
#include "cc/core/sharding/sharded_lookup.h"
#include "cc/ops/features.h"
#include "cc/ops/message_tensors.h"

namespace mxrec {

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
      if (remote_[i] && f.on_device) FailInvalid("A sharded table is looked up from the host.");
      const bool before_update = f.anchor >= 0 && outputs.rows != nullptr;
      jobs.push_back(
          {{Data<int64_t>(*f.keys), f.reduction, pooled_[i], defaults[i], send_counts_[i],
            before_update, f.on_device},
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

class NoteUseOp : public Kernel {
 public:
  using Kernel::Kernel;

 private:
  bool IsExpensive() override { return false; }
  void Run(tf::OpKernelContext* ctx) override { ctx->set_output(0, ctx->input(0)); }
};

class TableParkOp : public Kernel {
 public:
  explicit TableParkOp(tf::OpKernelConstruction* ctx) : Kernel(ctx), features_(ctx) {}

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
    const auto held = std::make_shared<std::vector<tf::Tensor>>();
    int64_t bytes = 0;
    for (int i = count; i < ctx->num_inputs(); ++i)
      bytes += held->emplace_back(ctx->input(i)).TotalBytes();
    int parked = 0;
    for (int i = 0; i < count; ++i) parked += features[i].anchor >= 0 && Data<float>(used)[i] != 0;
    const std::vector<float> largest =
        features[0].on_device ? std::vector(features_.outputs(), INFINITY) : Largest(ctx);

    for (int i = 0; i < count; ++i) {
      const Feature& f = features[i];
      if (f.anchor < 0) continue;
      float* const ticket = Output<float>(ctx, f.anchor, {Ledger::kTicketSize});
      if (Data<float>(used)[i] == 0) {
        std::fill_n(ticket, Ledger::kTicketSize, 0);
        continue;
      }
      KeyGradient gradient{Gradient(ctx, f, i), Data<int64_t>(*f.keys),
                           Data<uint64_t>(index_versions)[i], f.times, f.latest};
      gradient.gradient.most_upstream = largest[f.output];
      gradient.on_device = f.on_device;
      f.resource->ledger.Park(gradient, held, bytes / parked, ticket);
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

}  // namespace mxrec
