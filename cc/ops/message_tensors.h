// Messages between ranks (see cc/core/sharding/message_buffer.h) as tensors.
#pragma once

#include "cc/core/sharding/message_memory.h"
#include "cc/ops/kernel.h"

namespace mxrec {

inline Message<const uint8_t> AsMessage(const tf::Tensor& tensor) {
  return {Data<uint8_t>(tensor), static_cast<int64_t>(tensor.TotalBytes())};
}

// Makes an output of NewMessage's memory.
inline uint8_t* MessageOutput(tf::OpKernelContext* ctx, int output, int64_t bytes) {
  struct Memory : tf::TensorBuffer {
    Memory(std::shared_ptr<uint8_t> held, size_t bytes)
        : TensorBuffer(held.get()), held(std::move(held)), bytes(bytes) {}
    size_t size() const override { return bytes; }
    TensorBuffer* root_buffer() override { return this; }
    void FillAllocationDescription(tf::AllocationDescription*) const override {}

    const std::shared_ptr<uint8_t> held;
    const size_t bytes;
  };
  const tf::core::RefCountPtr<Memory> memory(new Memory(NewMessage(bytes), bytes));
  ctx->set_output(output, tf::Tensor(tf::DT_UINT8, {bytes}, memory.get()));
  return memory->held.get();
}

inline absl::Status MessageShapes(InferenceContext* c) {
  for (int i = 0; i < c->num_outputs(); ++i) c->set_output(i, c->UnknownShapeOfRank(1));
  return absl::OkStatus();
}

}  // namespace mxrec
