// A table's state as tensors, and back. Checkpoints store them under these names.
#include "cc/core/training/ledger_state.h"
#include "cc/ops/table_resource.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"

namespace mxrec {
namespace {

// The outputs of a save and the inputs of a load, in the order of Field. The held_* arrays are
// those of AccumulatedGradients.
#define MXREC_FIELDS(Kind)             \
  Kind("keys: int64")                  \
      .Kind("values: float")           \
      .Kind("optimizer_state: float")  \
      .Kind("last_seen: int64")        \
      .Kind("pending: int64")          \
      .Kind("removed: int64")          \
      .Kind("optimizer: uint8")        \
      .Kind("counters: int64")         \
      .Kind("held_entries: int64")     \
      .Kind("held_loss_scales: float") \
      .Kind("held_keys: int64")        \
      .Kind("held_shares: float")      \
      .Kind("held_upstream: float")    \
      .Kind("held_times: int64")       \
      .Kind("held_latest: int64")
enum Field {
  kKeys,
  kValues,
  kState,
  kLastSeen,
  kPending,
  kRemoved,
  kOptimizer,
  kCounters,
  kAccumulated
};
constexpr int kFields = kAccumulated + 7;

// The V2 ops also have *extras*: named arrays that only some tables have. The ops without extras
// remain for stored graphs.
#define MXREC_EXTRAS(Kind) \
  Kind("extras: extra_types").Attr("extra_types: list(type) >= 0").Attr("extra_names: list(string)")

// Where each extra lies among a kernel's inputs or outputs.
class Extras {
 public:
  Extras(tf::OpKernelConstruction* ctx, int first) {
    if (!ctx->HasAttr("extra_names")) return;
    const auto types = Attr<tf::DataTypeVector>(ctx, "extra_types");
    const auto names = ListAttr<std::string>(ctx, "extra_names", types.size());
    const std::map<std::string, tf::DataType> known = {
        {"string_keys", tf::DT_INT64},    {"string_lengths", tf::DT_INT64},
        {"string_bytes", tf::DT_UINT8},   {"scores", tf::DT_INT64},
        {"score_clock", tf::DT_INT64},    {"bfloat16_values", tf::DT_UINT16},
        {"float16_values", tf::DT_UINT16}};
    for (size_t i = 0; i < names.size(); ++i) {
      const bool fresh = places_.emplace(names[i], first + i).second;
      OP_REQUIRES(ctx, fresh && known.count(names[i]) > 0 && known.at(names[i]) == types[i],
                  absl::InvalidArgumentError("A table has no such array: " + names[i]));
    }
  }

  bool Has(const std::string& name) const { return places_.count(name) > 0; }
  int operator[](const std::string& name) const {
    if (!Has(name)) FailInvalid("The table's array '", name, "' is missing.");
    return places_.at(name);
  }

 private:
  std::map<std::string, int> places_;
};

// Returns the name of the extra that has the bits of 16-bit values. `values` then has no rows.
std::string ValuesName(RowType type) { return NameOf(type) + std::string("_values"); }

absl::Status SaveShapes(InferenceContext* c) {
  for (int i = 0; i < c->num_outputs(); ++i) {
    const int rank = i == kValues || i == kState || i == kPending ? 2 : 1;
    c->set_output(i, i < kFields ? c->UnknownShapeOfRank(rank) : c->UnknownShape());
  }
  c->set_output(kFields, c->Scalar());
  return absl::OkStatus();
}

// The inputs, `rows_only` and `next` are those of ExportRange and Exported. Stored graphs have the
// attribute `delta`, which must be false.
#define MXREC_SAVE               \
  Input("table: resource")       \
      .Input("start: int64")     \
      .Input("max_bytes: int64") \
      .Input("version: int64")   \
      .MXREC_FIELDS(Output)      \
      .Output("next: int64")     \
      .Attr("delta: bool")       \
      .SetShapeFn(SaveShapes)
REGISTER_OP("MxrecTableSave").MXREC_SAVE;
REGISTER_OP("MxrecTableSaveV2").MXREC_SAVE.MXREC_EXTRAS(Output).Attr("rows_only: bool = false");
// The next piece of a snapshot. It has no accumulated gradients.
REGISTER_OP("MxrecTableReadSnapshot")
    .Input("table: resource")
    .Input("checkpoint: int64")
    .Input("max_bytes: int64")
    .MXREC_FIELDS(Output)
    .Output("next: int64")
    .MXREC_EXTRAS(Output)
    .SetShapeFn(SaveShapes);

template <class Values>
void Write(tf::OpKernelContext* ctx, int output, const Values& values) {
  const int64_t size = values.size();
  std::copy(values.begin(), values.end(), Output<typename Values::value_type>(ctx, output, {size}));
}

class TableSaveOp : public TableKernel {
 public:
  explicit TableSaveOp(tf::OpKernelConstruction* ctx)
      : TableKernel(ctx),
        of_snapshot_(!ctx->HasAttr("delta")),
        rows_only_(ctx->HasAttr("rows_only") && Attr<bool>(ctx, "rows_only")),
        extras_(ctx, kFields + 1) {
    OP_REQUIRES(ctx, of_snapshot_ || !Attr<bool>(ctx, "delta"),
                absl::InvalidArgumentError("A delta is read from a snapshot."));
  }

 private:
  Access access() const override { return Access::kSave; }
  void RunOn(tf::OpKernelContext* ctx, TableResource& resource) override {
    Table& table = resource.table;
    const bool has_strings = extras_.Has("string_keys");
    const std::string half_width_name = ValuesName(table.options().row_type);
    const bool half_width = extras_.Has(half_width_name), scored = extras_.Has("scores");
    if (scored && table.options().scoring() == WhenFull::kError) {
      FailInvalid("Table '", table.name(), "' has no scores to save.");
    }
    const auto allocate = [&](int64_t count, bool timed) {
      int64_t* const times = Output<int64_t>(ctx, kLastSeen, {timed ? count : 0});
      float* const state =
          Output<float>(ctx, kState, {rows_only_ ? 0 : count, table.state_width()});
      return ExportArrays{
          Output<int64_t>(ctx, kKeys, {count}),
          Output<float>(ctx, kValues, {half_width ? 0 : count, table.dim()}),
          rows_only_ ? nullptr : state,
          timed ? times : nullptr,
          scored ? Output<int64_t>(ctx, extras_["scores"], {count}) : nullptr,
          half_width ? Output<uint16_t>(ctx, extras_[half_width_name], {count, table.dim()})
                     : nullptr};
    };
    const int64_t max_bytes = Scalar<int64_t>(ctx, 2, "max_bytes");
    auto [pending, removed, counters, next, strings, rule] =
        of_snapshot_ ? table.ReadSnapshot(Scalar<int64_t>(ctx, 1, "checkpoint"), max_bytes,
                                          allocate, WorkersOf(ctx))
                     : table.Export({Scalar<int64_t>(ctx, 1, "start"), max_bytes,
                                     Scalar<uint64_t>(ctx, 3, "version"), has_strings, rows_only_},
                                    allocate, WorkersOf(ctx));
    int64_t* out = Output<int64_t>(ctx, kPending, {static_cast<int64_t>(pending.size()), 3});
    for (const PendingKeys::Entry& entry : pending) {
      for (const int64_t value : {entry.key, int64_t{entry.count}, entry.time}) *out++ = value;
    }
    Write(ctx, kRemoved, removed);
    Write(ctx, kOptimizer, std::string(rule));
    Write(ctx, kCounters,
          std::vector<int64_t>{counters.step, static_cast<int64_t>(counters.seed),
                               counters.inserted, counters.evicted, counters.clock.now,
                               counters.clock.follows_timestamps, counters.decay.batch_ids,
                               __builtin_bit_cast(int64_t, counters.decay.initial_scale)});
    // They come with the last piece.
    const AccumulatedGradients accumulated = next == 0 && !rows_only_ && !of_snapshot_
                                                 ? ExportAccumulated(resource.ledger)
                                                 : AccumulatedGradients();
    Write(ctx, kAccumulated, accumulated.entries);
    Write(ctx, kAccumulated + 1, accumulated.loss_scales);
    Write(ctx, kAccumulated + 2, accumulated.keys);
    Write(ctx, kAccumulated + 3, accumulated.shares);
    Write(ctx, kAccumulated + 4, accumulated.upstream);
    Write(ctx, kAccumulated + 5, accumulated.times);
    Write(ctx, kAccumulated + 6, accumulated.latest);
    *Output<int64_t>(ctx, kFields, {}) = next;
    if (const UsageClock& usage = counters.usage; scored) {
      Write(
          ctx, extras_["score_clock"],
          std::vector<int64_t>{static_cast<int>(usage.policy), usage.now, usage.ids, usage.steps});
    }
    if (has_strings) {
      accumulated.strings.ForEach(
          [&all = strings](int64_t key, std::string_view text) { all.Add(key, text); });
      Write(ctx, extras_["string_keys"], strings.keys);
      Write(ctx, extras_["string_lengths"], strings.lengths);
      Write(ctx, extras_["string_bytes"], strings.bytes);
    }
  }

  const bool of_snapshot_, rows_only_;
  const Extras extras_;
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableSave").Device(tf::DEVICE_CPU), TableSaveOp);
REGISTER_KERNEL_BUILDER(Name("MxrecTableSaveV2").Device(tf::DEVICE_CPU), TableSaveOp);
REGISTER_KERNEL_BUILDER(Name("MxrecTableReadSnapshot").Device(tf::DEVICE_CPU), TableSaveOp);

// A `whole` replaces the table's state. A `piece` or `delta` is merged into a table that is being
// staged. If another rule wrote the state, a table that follows takes that rule, and any other
// starts its own afresh. `keeps_state` is for a `whole`: see Table::ImportRows.
#define MXREC_RESTORE                            \
  Input("table: resource")                       \
      .MXREC_FIELDS(Input)                       \
      .Attr("kind: {'whole', 'piece', 'delta'}") \
      .SetShapeFn(tf::shape_inference::NoOutputs)
REGISTER_OP("MxrecTableRestore").MXREC_RESTORE;
REGISTER_OP("MxrecTableRestoreV2")
    .MXREC_RESTORE.MXREC_EXTRAS(Input)
    .Attr("keeps_state: bool = false");

class TableRestoreOp : public TableKernel {
 public:
  explicit TableRestoreOp(tf::OpKernelConstruction* ctx)
      : TableKernel(ctx),
        kind_(Attr<std::string>(ctx, "kind")),
        keeps_state_(ctx->HasAttr("keeps_state") && Attr<bool>(ctx, "keeps_state")),
        extras_(ctx, 1 + kFields) {}

 private:
  static const tf::Tensor& Input(tf::OpKernelContext* ctx, int field) {
    return ctx->input(1 + field);
  }

  Access access() const override { return Access::kReplace; }
  void RunOn(tf::OpKernelContext* ctx, TableResource& resource) override {
    Table& table = resource.table;
    const SavedPiece piece = ReadPiece(ctx, table);
    // The table's unfinished accumulation is part of the state that it keeps.
    if (keeps_state_) return table.ImportRows(piece, WorkersOf(ctx));
    const auto accumulated = [ctx](int i) -> auto& { return Input(ctx, kAccumulated + i); };
    ImportAccumulated(resource.ledger,
                      {ToVector<int64_t>(accumulated(0)), ToVector<float>(accumulated(1)),
                       ToVector<int64_t>(accumulated(2)), ToVector<float>(accumulated(3)),
                       ToVector<float>(accumulated(4)), ToVector<int64_t>(accumulated(5)),
                       ToVector<int64_t>(accumulated(6)),
                       accumulated(2).NumElements() > 0 ? piece.strings : KeyStrings()},
                      [&] {
                        kind_ == "whole" ? table.Import(piece, WorkersOf(ctx))
                                         : table.Merge(piece, WorkersOf(ctx));
                      });
  }

  SavedPiece ReadPiece(tf::OpKernelContext* ctx, const Table& table) const {
    const auto require = [&](int field, const tf::TensorShape& shape,
                             const std::string& name) -> auto& {
      RequireShape(Input(ctx, field), shape, name + " saved for table '" + table.name() + "'");
      return Input(ctx, field);
    };
    // An extra that is empty counts as absent.
    const auto extra = [&](const std::string& name, const tf::TensorShape& shape) {
      const bool given = extras_.Has(name) && ctx->input(extras_[name]).NumElements() > 0;
      return given ? &require(extras_[name] - 1, shape, "The " + name) : nullptr;
    };
    SavedPiece piece;
    piece.delta = kind_ == "delta";
    piece.count = Input(ctx, kKeys).NumElements();
    piece.rows.keys = Data<int64_t>(Input(ctx, kKeys));
    for (const RowType type : {RowType::kBFloat16, RowType::kFloat16}) {
      if (const tf::Tensor* const bits = extra(ValuesName(type), {piece.count, table.dim()})) {
        piece.rows.half_width_values = Data<uint16_t>(*bits);
        piece.half_width_type = type;
      }
    }
    const int64_t wide_rows = piece.rows.half_width_values != nullptr ? 0 : piece.count;
    piece.rows.values = Data<float>(require(kValues, {wide_rows, table.dim()}, "The values"));
    piece.rule = table.RuleFor(std::string(Input(ctx, kOptimizer).tensor_data()));
    if (piece.rule) {
      const int width = RowLayout(table.dim(), *piece.rule).state_width();
      piece.rows.state = Data<float>(require(kState, {piece.count, width}, "The optimizer state"));
    }
    if (Input(ctx, kLastSeen).NumElements() > 0) {
      piece.rows.times = Data<int64_t>(require(kLastSeen, {piece.count}, "The times"));
    }
    // Versions 1 and 2 of the format have the first six.
    const int counters = Input(ctx, kCounters).NumElements() == 6 ? 6 : 8;
    const int64_t* const saved = Data<int64_t>(require(kCounters, {counters}, "The counters"));
    piece.counters = {piece.rule ? saved[0] : 0,
                      static_cast<uint64_t>(saved[1]),
                      saved[2],
                      saved[3],
                      {saved[4], saved[5] != 0}};
    if (counters == 8) piece.counters.decay = {saved[6], __builtin_bit_cast(double, saved[7])};
    if (const tf::Tensor* const clock = extra("score_clock", {4})) {
      const int64_t* const n = Data<int64_t>(*clock);
      piece.counters.usage = {static_cast<WhenFull>(n[0]), n[1], n[2], n[3]};
    }
    if (const tf::Tensor* const scores = extra("scores", {piece.count})) {
      piece.rows.scores = Data<int64_t>(*scores);
    }
    const int64_t pending = Input(ctx, kPending).NumElements() / 3;
    const int64_t* entry = Data<int64_t>(require(kPending, {pending, 3}, "The pending keys"));
    for (int64_t i = 0; i < pending; ++i, entry += 3) {
      const uint32_t count = std::clamp<int64_t>(entry[1], 0, UINT32_MAX);
      piece.pending.push_back({entry[0], entry[2], count});
    }
    piece.removed = ToVector<int64_t>(Input(ctx, kRemoved));
    if (extras_.Has("string_keys")) {
      piece.strings = {ToVector<int64_t>(ctx->input(extras_["string_keys"])),
                       ToVector<int64_t>(ctx->input(extras_["string_lengths"])),
                       std::string(ctx->input(extras_["string_bytes"]).tensor_data())};
    }
    return piece;
  }

  const std::string kind_;
  const bool keeps_state_;
  const Extras extras_;
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableRestore").Device(tf::DEVICE_CPU), TableRestoreOp);
REGISTER_KERNEL_BUILDER(Name("MxrecTableRestoreV2").Device(tf::DEVICE_CPU), TableRestoreOp);

}  // namespace
}  // namespace mxrec
