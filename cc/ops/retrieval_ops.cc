// A table as a whole: its best keys for a query, and random keys.
#include "cc/ops/table_resource.h"
#include "tensorflow/core/framework/op.h"

namespace mxrec {
namespace {

// The outputs that both ops start with. Without `strings`, the last is empty.
FoundKeys AllocateFound(tf::OpKernelContext* ctx, const tf::TensorShape& shape, bool strings) {
  FoundKeys found{Output<float>(ctx, 0, shape), Output<int64_t>(ctx, 1, shape)};
  tf::tstring* const texts = Output<tf::tstring>(ctx, 2, strings ? shape : tf::TensorShape{0});
  if (strings) {
    found.take_string = [texts](int64_t place, std::string_view text) {
      texts[place].assign(text.data(), text.size());
    };
  }
  return found;
}

absl::Status FoundShapes(InferenceContext* c, int rank) {
  bool strings;
  TF_RETURN_IF_ERROR(c->GetAttr("strings", &strings));
  for (int i = 0; i < c->num_outputs(); ++i) {
    c->set_output(i, i > 2 ? c->Scalar() : c->UnknownShapeOfRank(i < 2 || strings ? rank : 1));
  }
  return absl::OkStatus();
}

// Query q leaves out the keys from excluded[splits[q]] up to excluded[splits[q + 1]].
REGISTER_OP("MxrecTableTopK")
    .Input("table: resource")
    .Input("queries: float")
    .Input("k: int64")
    .Input("excluded: int64")
    .Input("splits: int64")
    .Output("scores: float")
    .Output("keys: int64")
    .Output("texts: string")
    .Attr("cosine: bool")
    .Attr("strings: bool")
    .SetShapeFn([](InferenceContext* c) { return FoundShapes(c, 2); });

class TableTopKOp : public TableKernel {
 public:
  explicit TableTopKOp(tf::OpKernelConstruction* ctx)
      : TableKernel(ctx),
        cosine_(Attr<bool>(ctx, "cosine")),
        strings_(Attr<bool>(ctx, "strings")) {}

 private:
  void RunOn(tf::OpKernelContext* ctx, TableResource& resource) override {
    const Table& table = resource.table;
    const tf::Tensor &queries = ctx->input(1), &excluded = ctx->input(3), &splits = ctx->input(4);
    const int64_t count = queries.dims() == 2 ? queries.dim_size(0) : 0;
    RequireShape(queries, {count, table.dim()}, "The queries for table '" + table.name() + "'");
    const int64_t* const starts = Data<int64_t>(splits);
    if (splits.NumElements() != count + 1 || starts[0] != 0 ||
        starts[count] != excluded.NumElements() || !std::is_sorted(starts, starts + count + 1)) {
      FailInvalid("`exclude` must have a row of keys for each of the ", count, " queries.");
    }
    const int64_t k = Scalar<int64_t>(ctx, 2, "k");
    if (k > std::numeric_limits<int32_t>::max() / std::max<int64_t>(count, 1)) {
      FailInvalid("top_k gives at most 2^31 keys in a call. Use a smaller k, or fewer queries.");
    }
    const FoundKeys found = AllocateFound(ctx, Shape({count}, {std::max<int64_t>(k, 0)}), strings_);
    table.TopK({Data<float>(queries), count, k, cosine_, Data<int64_t>(excluded), starts}, found,
               WorkersOf(ctx));
  }

  const bool cosine_, strings_;
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableTopK").Device(tf::DEVICE_CPU), TableTopKOp);

// A key's chance is its weight over the total. `stream` is random, and new at each call.
REGISTER_OP("MxrecTableRandomKeys")
    .Input("table: resource")
    .Input("count: int64")
    .Input("power: double")
    .Input("random_seed: int64")
    .Output("weights: float")
    .Output("keys: int64")
    .Output("texts: string")
    .Output("total_weight: double")
    .Output("stream: int64")
    .Attr("strings: bool")
    .SetShapeFn([](InferenceContext* c) { return FoundShapes(c, 1); });

class TableRandomKeysOp : public TableKernel {
 public:
  explicit TableRandomKeysOp(tf::OpKernelConstruction* ctx)
      : TableKernel(ctx), strings_(Attr<bool>(ctx, "strings")) {}

 private:
  void RunOn(tf::OpKernelContext* ctx, TableResource& resource) override {
    const DrawRequest request{Scalar<int64_t>(ctx, 1, "count"), Scalar<double>(ctx, 2, "power"),
                              Scalar<uint64_t>(ctx, 3, "seed")};
    const Drawn drawn = resource.table.Draw(
        request, [&](int64_t count) { return AllocateFound(ctx, Shape({}, {count}), strings_); });
    *Output<double>(ctx, 3, {}) = drawn.total_weight;
    *Output<uint64_t>(ctx, 4, {}) = drawn.stream;
  }

  const bool strings_;
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableRandomKeys").Device(tf::DEVICE_CPU), TableRandomKeysOp);

}  // namespace
}  // namespace mxrec
