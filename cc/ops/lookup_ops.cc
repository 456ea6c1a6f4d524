// Looking features up in their tables, and parking the gradient. See cc/core/training/ledger.h.
#include "cc/ops/lookup_kernels.h"
#include "tensorflow/core/common_runtime/input_colocation_exemption_registry.h"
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

absl::Status TicketShapes(InferenceContext* c) {
  for (int i = 0; i < c->num_outputs(); ++i) c->set_output(i, c->Vector(Ledger::kTicketSize));
  return absl::OkStatus();
}

// `anchors` are there to take the tickets as their gradients. A `remote` feature's rows are in
// `replies`, at its `places` (see cc/core/sharding/sharded_lookup.h). `rows`, `winners` and
// `gathered` are as in cc/ops/bag_call.h. `epochs` has each table's index version (see
// KeyGradient). `uses` is zeros; its gradient says which outputs had one. `training_if_recorded` is
// for a graph, which does not know when it is traced whether a gradient will be taken: it is, if
// anything reads `rows`.
#define MXREC_LOOKUP(Row)                                \
  MXREC_FEATURES.Input("anchors: anchors_count * float") \
      .Input("defaults: float")                          \
      .Input("places: places_count * int64")             \
      .Input("replies: uint8")                           \
      .Output("out: outputs_count * float")              \
      .Output("rows: N * " #Row)                         \
      .Output("winners: N * " #Row)                      \
      .Output("gathered: weights_count * float")         \
      .Output("epochs: int64")                           \
      .Output("uses: float")                             \
      .Attr("places_count: int >= 0")                    \
      .Attr("dims: list(int)")                           \
      .Attr("pooled: list(bool)")                        \
      .Attr("remote: list(bool)")                        \
      .Attr("send_counts: list(int)")                    \
      .Attr("training: bool")                            \
      .Attr("keep_rows: bool")                           \
      .Attr("keep_values: list(bool)")                   \
      .Attr("training_if_recorded: bool = false")        \
      .SetShapeFn(LookupShapes)
REGISTER_OP("MxrecTableLookup").MXREC_LOOKUP(int32);
REGISTER_KERNEL_BUILDER(Name("MxrecTableLookup").Device(tf::DEVICE_CPU), TableLookupOp);

// Passes on one of a lookup's `features` outputs. Its gradient marks that feature in `uses`.
REGISTER_OP("MxrecNoteUse")
    .Input("value: float")
    .Input("uses: float")
    .Output("out: float")
    .Attr("feature: int >= 0")
    .Attr("features: int >= 1")
    .SetShapeFn(tf::shape_inference::UnchangedShape);
REGISTER_KERNEL_BUILDER(Name("MxrecNoteUse").Device(tf::DEVICE_CPU), NoteUseOp);

// The gradient of MxrecTableLookup with respect to its anchors. It changes no row. A feature whose
// entry in `used` is 0 has no gradient, and a ticket of zeros.
#define MXREC_PARK(Row)                                   \
  MXREC_FEATURES.Input("upstream: outputs_count * float") \
      .Input("rows: N * " #Row)                           \
      .Input("winners: N * " #Row)                        \
      .Input("epochs: int64")                             \
      .Input("used: float")                               \
      .Output("tickets: anchors_count * float")           \
      .SetShapeFn(TicketShapes)
REGISTER_OP("MxrecTablePark").MXREC_PARK(int32);
REGISTER_KERNEL_BUILDER(Name("MxrecTablePark").Device(tf::DEVICE_CPU), TableParkOp);

// The same two for tables on the device `gpu`. A table's handle is always on the host, so that one
// op can step tables wherever they are, and TensorFlow would otherwise put these beside it. Their
// CPU kernels are for a SavedModel that is loaded without a GPU. TensorFlow would take int32
// tensors through the host.
REGISTER_OP("MxrecGpuTableLookup").MXREC_LOOKUP(uint32).Attr("gpu: string");
REGISTER_OP("MxrecGpuTablePark").MXREC_PARK(uint32);
const tf::input_colocation_exemption_registration::InputColocationExemptionRegistration
    exempt_lookup("MxrecGpuTableLookup"),
    exempt_park("MxrecGpuTablePark");
REGISTER_KERNEL_BUILDER(Name("MxrecGpuTableLookup").Device(tf::DEVICE_CPU), TableLookupOp);
REGISTER_KERNEL_BUILDER(Name("MxrecGpuTablePark").Device(tf::DEVICE_CPU), TableParkOp);

}  // namespace
}  // namespace mxrec
