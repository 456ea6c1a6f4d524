// The attributes and inputs that describe N lookups, called features, in the op that makes them and
// in the op that takes their gradient.
#pragma once

#include <vector>

#include "cc/ops/bag_call.h"
#include "cc/ops/table_resource.h"

namespace mxrec {

// Each list attribute has an entry for each feature. `offsets` and `weights` have a tensor for each
// feature that needs one. `times` has two for each `timed` feature: a time for each id, and the
// batch's largest. With `joined`, the N outputs lie side by side in one tensor.
#define MXREC_FEATURES                                                  \
  Input("tables: N * resource")                                         \
      .Input("keys: N * int64")                                         \
      .Input("offsets: offsets_count * int64")                          \
      .Input("weights: weights_count * float")                          \
      .Input("times: times_count * int64")                              \
      .Attr("N: int >= 1")                                              \
      .Attr("offsets_count: int >= 0")                                  \
      .Attr("weights_count: int >= 0")                                  \
      .Attr("times_count: int >= 0")                                    \
      .Attr("outputs_count: int >= 1")                                  \
      .Attr("anchors_count: int >= 0")                                  \
      .Attr("layouts: list({'each', 'last_axis', 'starts', 'splits'})") \
      .Attr("modes: list({'sum', 'mean', 'sqrtn', 'max'})")             \
      .Attr("weighted: list(bool)")                                     \
      .Attr("timed: list(bool)")                                        \
      .Attr("anchored: list(bool)")                                     \
      .Attr("joined: bool")

// For each table, what LookupRequest::default_row should be. `defaults` holds a row for each table.
// A key without a row reads its initial values only where a step is about to give it those.
std::vector<const float*> DefaultRows(const tf::Tensor& defaults,
                                      const std::vector<const Table*>& tables,
                                      const std::vector<bool>& trained);

// One feature in one call. It borrows the input tensors.
struct Feature {
  TableResource* resource;
  const tf::Tensor* keys;
  Reduction<float> reduction;
  const int64_t* times;
  int64_t latest;
  int anchor;  // its place among the anchored features, or -1

  int output;              // which of the outputs holds it
  tf::TensorShape shape;   // of that output, less the last axis
  int64_t column, stride;  // where it lies in that output's rows, and their width

  const Table& table() const { return resource->table; }
};

class Features {
 public:
  explicit Features(tf::OpKernelConstruction* ctx);

  int size() const { return size_; }
  int outputs() const { return joined_ ? 1 : size_; }
  bool weighted(int feature) const { return inputs_[feature].call.weighted(); }
  std::vector<Feature> Read(tf::OpKernelContext* ctx) const;

 private:
  // The inputs of one feature, or -1 for those that it lacks.
  struct Inputs {
    BagCall call;
    int offsets, weights, times, anchor;
  };

  const int size_;
  const bool joined_;
  std::vector<Inputs> inputs_;
};

}  // namespace mxrec
