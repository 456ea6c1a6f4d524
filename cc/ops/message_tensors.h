// Messages between ranks (see cc/core/sharding/message_buffer.h) as tensors.
#pragma once

#include "cc/core/sharding/message_memory.h"
#include "cc/ops/kernel.h"

namespace mxrec {

inline Message<const uint8_t> AsMessage(const tf::Tensor& tensor) {
  return {Data<uint8_t>(tensor), static_cast<int64_t>(tensor.TotalBytes())};
}

// Allocates an output with NewMessage, and returns its memory.
inline uint8_t* MessageOutput(tf::OpKernelContext* ctx, int output, int64_t bytes) {
  struct Memory : tf::TensorBuffer {
    Memory(std::shared_ptr<uint8_t> message, size_t bytes)
        : TensorBuffer(message.get()), message(std::move(message)), bytes(bytes) {}
    size_t size() const override { return bytes; }
    TensorBuffer* root_buffer() override { return this; }
    void FillAllocationDescription(tf::AllocationDescription*) const override {}

    const std::shared_ptr<uint8_t> message;
    const size_t bytes;
  };
  const tf::core::RefCountPtr<Memory> memory(new Memory(NewMessage(bytes), bytes));
  ctx->set_output(output, tf::Tensor(tf::DT_UINT8, {bytes}, memory.get()));
  return memory->message.get();
}

inline absl::Status MessageShapes(InferenceContext* c) {
  for (int i = 0; i < c->num_outputs(); ++i) c->set_output(i, c->UnknownShapeOfRank(1));
  return absl::OkStatus();
}

}  // namespace mxrec
