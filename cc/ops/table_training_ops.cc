// A training step: look up, park the gradient, redeem the tickets. See cc/core/ledger.h.
#include <array>

#include "cc/ops/bag_call.h"
#include "cc/ops/table_resource.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"

namespace mxrec {
namespace {

// `anchor` is there to take the ticket as its gradient; it is empty if the table takes none.
// `default_value`, a scalar or a row, is read by keys without a row unless `training`.
REGISTER_OP("MxrecTableLookup")
    .Input("table: resource")
    .Input("anchor: float")
    .Input("keys: int64")
    .Input("offsets: int64")
    .Input("weights: float")
    .Input("default_value: float")
    .Output("out: float")
    .Output("rows: int32")
    .Output("winners: int32")
    .Output("gathered: float")
    .Output("epoch: int64")
    .Attr(kLayoutAttr)
    .Attr(kModeAttr)
    .Attr(kWeightedAttr)
    .Attr("keep_rows: bool")
    .Attr("keep_values: bool")
    .Attr("dim: int >= 1")
    .Attr("pooled: bool")
    .Attr("training: bool")
    .Attr("anchored: bool")
    .Attr("send_count: int >= 0")
    .SetShapeFn([](InferenceContext* c) {
      int64_t dim;
      TF_RETURN_IF_ERROR(c->GetAttr("dim", &dim));
      c->set_output(4, c->Scalar());
      return ForwardShapes(c, 2, 3, c->MakeDim(dim));
    });

class TableLookupOp : public TableKernel {
 public:
  explicit TableLookupOp(tf::OpKernelConstruction* ctx)
      : TableKernel(ctx),
        call_(ctx),
        pooled_(Attr<bool>(ctx, "pooled")),
        training_(Attr<bool>(ctx, "training")),
        send_count_(Attr<int64_t>(ctx, "send_count")) {}

 private:
  void RunOn(tf::OpKernelContext* ctx, TableResource& resource) override {
    const Table& table = resource.table;
    CheckAnchor(ctx->input(1), table);
    const tf::Tensor &keys = ctx->input(2), &default_value = ctx->input(5);
    std::vector<float> default_row;
    if (default_value.dims() == 0) {
      default_row.assign(table.dim(), *Data<float>(default_value));
    } else {
      RequireShape(default_value, {table.dim()}, "A default value that is not a scalar");
      default_row.assign(Data<float>(default_value), Data<float>(default_value) + table.dim());
    }
    const auto [bags, shape] = call_.Divide(keys, ctx->input(3));
    const LookupRequest request{Data<int64_t>(keys), call_.Reduce<float>(bags, keys, ctx->input(4)),
                                pooled_, training_ ? nullptr : default_row.data(), send_count_};
    const PoolOutputs<float> outputs = call_.Allocate<float>(ctx, keys, shape, table.dim());
    *Output<int64_t>(ctx, 4, {}) = table.Lookup(request, outputs, WorkersOf(ctx));
  }

  // An anchor stays zero unless something has taken tickets for its true gradient.
  static void CheckAnchor(const tf::Tensor& anchor, const Table& table) {
    const uint32_t* const bits = Data<uint32_t>(anchor);
    uint32_t any = 0;
    for (int64_t i = 0, size = anchor.NumElements(); i < size; ++i) any |= bits[i];
    if (any << 1 == 0) return;
    Fail(Error::Code::kFailedPrecondition, "The anchor of table '", table.name(),
         "' was updated like an ordinary variable, which trains no row. Pass "
         "model.trainable_variables, not tf.Variable objects, to a Keras 3 optimizer.");
  }

  const ForwardCall call_;
  const bool pooled_, training_;
  const int64_t send_count_;
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableLookup").Device(tf::DEVICE_CPU), TableLookupOp);

// The gradient of MxrecTableLookup with respect to its anchor. It changes no row.
REGISTER_OP("MxrecTablePark")
    .Input("table: resource")
    .Input("upstream: float")
    .Input("rows: int32")
    .Input("offsets: int64")
    .Input("weights: float")
    .Input("winners: int32")
    .Input("keys: int64")
    .Input("epoch: int64")
    .Output("ticket: float")
    .Attr(kLayoutAttr)
    .Attr(kModeAttr)
    .Attr(kWeightedAttr)
    .SetShapeFn([](InferenceContext* c) {
      c->set_output(0, c->Vector(Ledger::kTicketSize));
      return absl::OkStatus();
    });

class TableParkOp : public TableKernel {
 public:
  explicit TableParkOp(tf::OpKernelConstruction* ctx) : TableKernel(ctx), call_(ctx) {}

 private:
  void RunOn(tf::OpKernelContext* ctx, TableResource& resource) override {
    // Holding a reference also keeps TensorFlow from reusing a buffer in place.
    const auto held = std::make_shared<std::array<tf::Tensor, 6>>();
    int64_t bytes = 0;
    for (size_t i = 0; i < held->size(); ++i)
      bytes += ((*held)[i] = ctx->input(i + 1)).TotalBytes();
    const tf::Tensor &rows = (*held)[1], &keys = (*held)[5];
    RequireShape(keys, rows.shape(), "keys");
    const KeyGradient gradient{call_.Gradient<float>(held->data(), resource.table.dim()),
                               Data<int64_t>(keys), Scalar<uint64_t>(ctx, 7, "epoch")};
    resource.ledger.Park(gradient, held, bytes, Output<float>(ctx, 0, {Ledger::kTicketSize}));
  }

  const BagCall call_;
};
REGISTER_KERNEL_BUILDER(Name("MxrecTablePark").Device(tf::DEVICE_CPU), TableParkOp);

REGISTER_OP("MxrecTableStep")
    .Input("table: resource")
    .Input("tickets: float")
    .Input("learning_rate: float")
    .Input("loss_scale: float")
    .Attr("accumulation_steps: int >= 1")
    .Attr("dynamic_scaler: int")
    .SetShapeFn(tf::shape_inference::NoOutputs);

class TableStepOp : public TableKernel {
 public:
  explicit TableStepOp(tf::OpKernelConstruction* ctx)
      : TableKernel(ctx),
        accumulation_steps_(Attr<int>(ctx, "accumulation_steps")),
        dynamic_scaler_(Attr<int64_t>(ctx, "dynamic_scaler")) {}

 private:
  void RunOn(tf::OpKernelContext* ctx, TableResource& resource) override {
    const std::string& name = resource.table.name();
    RequireShape(ctx->input(1), {Ledger::kTicketSize}, "The gradient of a table's anchor");
    const StepContext context{Scalar<float>(ctx, 2, "The learning rate"),
                              Scalar<float>(ctx, 3, "The loss scale"), accumulation_steps_,
                              dynamic_scaler_};
    if (!std::isnormal(context.loss_scale)) {
      FailInvalid("Table '", name, "' cannot divide by the loss scale ", context.loss_scale, ".");
    }
    const auto outcome =
        resource.ledger.Redeem(Data<float>(ctx->input(1)), context, WorkersOf(ctx));
    if (outcome != Ledger::Outcome::kNotFinite) return;
    const int64_t skipped = resource.ledger.skipped_steps();
    if ((skipped & (skipped - 1)) == 0) {  // the 1st, 2nd, 4th, 8th...
      LOG(WARNING) << "Table '" << name << "' skipped a step whose gradient is not finite ("
                   << skipped << " so far).";
    }
  }

  const int accumulation_steps_;
  const int64_t dynamic_scaler_;
};
REGISTER_KERNEL_BUILDER(Name("MxrecTableStep").Device(tf::DEVICE_CPU), TableStepOp);

}  // namespace
}  // namespace mxrec
