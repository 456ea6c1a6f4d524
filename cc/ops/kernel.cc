#include "cc/ops/kernel.h"

#include <new>
#include <stdexcept>

#include "cc/core/base/slab_array.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/platform/denormal.h"
#include "tensorflow/core/platform/threadpool.h"

namespace mxrec {
namespace {

absl::StatusCode CodeOf(const Error& error) {
  switch (error.code()) {
    case Error::Code::kInvalidArgument:
      return absl::StatusCode::kInvalidArgument;
    case Error::Code::kResourceExhausted:
      return absl::StatusCode::kResourceExhausted;
    case Error::Code::kFailedPrecondition:
      return absl::StatusCode::kFailedPrecondition;
    case Error::Code::kDataLoss:
      return absl::StatusCode::kDataLoss;
  }
  return absl::StatusCode::kInternal;
}

}  // namespace

void Kernel::Compute(tf::OpKernelContext* ctx) {
  // The pool's threads flush subnormal floats. This one must too, or results would depend on which
  // thread took which task.
  const tf::port::ScopedFlushDenormal flush;
  try {
    Run(ctx);
  } catch (const absl::Status& status) {
    ctx->SetStatus(status);
  } catch (const Error& error) {
    ctx->SetStatus(absl::Status(CodeOf(error), error.what()));
  } catch (const std::bad_alloc&) {
    ctx->SetStatus(absl::ResourceExhaustedError(
        "mxrec ran out of memory. No row was lost. Use a smaller batch, or remove keys."));
  } catch (const std::exception& error) {
    ctx->SetStatus(absl::InternalError(error.what()));
  }
}

void Check(const absl::Status& status) {
  if (!status.ok()) throw status;
}

int InputStart(const tf::OpKernel& kernel, const char* name) {
  int start = 0, stop = 0;
  kernel.InputRange(name, &start, &stop).IgnoreError();
  return start;
}

Workers WorkersOf(tf::OpKernelContext* ctx) {
  const auto* const threads = ctx->device()->tensorflow_cpu_worker_threads();
  return Workers(threads->num_threads, [pool = threads->workers](std::function<void()> task) {
    pool->Schedule(std::move(task));
  });
}

tf::core::RefCountPtr<tf::Var> VariableAt(tf::OpKernelContext* ctx, int input,
                                          const std::string& name) {
  RequireShape(ctx->input(input), {}, name);
  tf::core::RefCountPtr<tf::Var> variable;
  Check(tf::LookupResource(ctx, *Data<tf::ResourceHandle>(ctx->input(input)), &variable));
  return variable;
}

void* AllocateOutput(tf::OpKernelContext* ctx, int output, const tf::TensorShape& shape) {
  tf::Tensor* tensor = nullptr;
  Check(ctx->allocate_output(output, shape, &tensor));
  // From this size on, malloc maps fresh memory for each tensor, and faulting it in 4 KB at a time
  // takes longer than the lookup that fills it.
  constexpr size_t kAlwaysFreshBytes = 32 << 20;
  if (tensor->TotalBytes() >= kAlwaysFreshBytes && ctx->device()->device_type() == tf::DEVICE_CPU) {
    AdviseHugePages(tensor->data(), tensor->TotalBytes());
  }
  return tensor->data();
}

tf::TensorShape Shape(tf::TensorShape leading, std::initializer_list<int64_t> more) {
  for (const int64_t size : more) Check(leading.AddDimWithStatus(size));
  return leading;
}

void RequireShape(const tf::Tensor& tensor, const tf::TensorShape& shape, const std::string& name) {
  if (tensor.shape() == shape) return;
  FailInvalid(name, " must have shape ", shape.DebugString(), ", but has shape ",
              tensor.shape().DebugString(), ".");
}

}  // namespace mxrec
