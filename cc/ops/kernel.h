// What every kernel shares: errors become statuses, and tensors become plain arrays.
#pragma once

#include <initializer_list>
#include <string>
#include <vector>

#include "cc/core/base/error.h"
#include "cc/core/base/workers.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/resource_var.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace mxrec {

namespace tf = ::tensorflow;
using tf::shape_inference::InferenceContext;
using tf::shape_inference::ShapeHandle;

// A kernel that reports errors by throwing. No exception gets past Compute.
class Kernel : public tf::OpKernel {
 public:
  using tf::OpKernel::OpKernel;
  void Compute(tf::OpKernelContext* ctx) final;

 protected:
  virtual void Run(tf::OpKernelContext* ctx) = 0;
};

// Throws unless `status` is OK.
void Check(const absl::Status& status);

template <class T>
T Attr(tf::OpKernelConstruction* ctx, const char* name) {
  T value{};
  if (const absl::Status status = ctx->GetAttr(name, &value); !status.ok()) ctx->CtxFailure(status);
  return value;
}

// A list attribute, which must have `size` entries. It has that many even if the check fails.
template <class T>
std::vector<T> ListAttr(tf::OpKernelConstruction* ctx, const char* name, int size) {
  std::vector<T> list = Attr<std::vector<T>>(ctx, name);
  if (static_cast<int>(list.size()) != size) {
    ctx->CtxFailure(absl::InvalidArgumentError(std::string(name) + " has the wrong length."));
  }
  list.resize(size);
  return list;
}

// Where an input that is a list starts among the kernel's inputs.
int InputStart(const tf::OpKernel& kernel, const char* name);

// TensorFlow's intra-op pool.
Workers WorkersOf(tf::OpKernelContext* ctx);

// `leading` followed by `more`. Throws if the number of elements overflows.
tf::TensorShape Shape(tf::TensorShape leading, std::initializer_list<int64_t> more);

// Throws unless the tensor, called `name` in the message, has this shape.
void RequireShape(const tf::Tensor& tensor, const tf::TensorShape& shape, const std::string& name);

template <class T>
const T* Data(const tf::Tensor& tensor) {
  return static_cast<const T*>(tensor.data());
}

template <class T>
std::vector<T> ToVector(const tf::Tensor& tensor) {
  return {Data<T>(tensor), Data<T>(tensor) + tensor.NumElements()};
}

template <class T>
T Scalar(tf::OpKernelContext* ctx, int input, const std::string& name) {
  RequireShape(ctx->input(input), {}, name);
  return *Data<T>(ctx->input(input));
}

// The variable whose handle is this input, which is called `name` in messages.
tf::core::RefCountPtr<tf::Var> VariableAt(tf::OpKernelContext* ctx, int input,
                                          const std::string& name);

void* AllocateOutput(tf::OpKernelContext* ctx, int output, const tf::TensorShape& shape);

template <class T>
T* Output(tf::OpKernelContext* ctx, int output, const tf::TensorShape& shape) {
  return static_cast<T*>(AllocateOutput(ctx, output, shape));
}

}  // namespace mxrec
