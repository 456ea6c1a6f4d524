// Messages between ranks (see cc/core/sharding/message_buffer.h) as tensors.
#pragma once

#include <numeric>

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

// The rest is for the ops that leave the exchange to their caller. Their messages lie end to end in
// one tensor, `bytes`, and its neighbour `splits` says where each starts.

inline RecvBuffer ReadMessages(tf::OpKernelContext* ctx, int input) {
  const tf::Tensor& bytes = ctx->input(input);
  const std::vector<int64_t> splits = ToVector<int64_t>(ctx->input(input + 1));
  const auto unaligned = [](int64_t split) { return split % 8 != 0; };
  if (splits.size() < 2 || splits[0] != 0 || splits.back() != bytes.NumElements() ||
      !std::is_sorted(splits.begin(), splits.end()) ||
      std::any_of(splits.begin(), splits.end(), unaligned)) {
    FailInvalid("The splits do not divide the bytes into one message for each rank.");
  }
  RecvBuffer received;
  for (size_t i = 1; i < splits.size(); ++i)
    received.push_back({Data<uint8_t>(bytes) + splits[i - 1], splits[i] - splits[i - 1]});
  return received;
}

// Room in an op's first two outputs.
inline AllocateMessages MessageOutputs(tf::OpKernelContext* ctx) {
  return [ctx](const std::vector<int64_t>& sizes) {
    const int64_t ranks = sizes.size();
    int64_t* const splits = Output<int64_t>(ctx, 1, {ranks + 1});
    splits[0] = 0;
    std::partial_sum(sizes.begin(), sizes.end(), splits + 1);
    uint8_t* const bytes = Output<uint8_t>(ctx, 0, {splits[ranks]});
    return EachBy([=](int rank, int64_t) { return bytes + splits[rank]; })(sizes);
  };
}

inline absl::Status MessageShapes(InferenceContext* c) {
  for (int i = 0; i < c->num_outputs(); ++i) c->set_output(i, c->UnknownShapeOfRank(1));
  return absl::OkStatus();
}

}  // namespace mxrec
