// A MessageBuffer (see cc/core/sharding/message_buffer.h) as two neighbouring inputs or outputs:
// its bytes, and its splits.
#pragma once

#include "cc/core/sharding/message_buffer.h"
#include "cc/ops/kernel.h"

namespace mxrec {

inline RecvBuffer ReadMessages(tf::OpKernelContext* ctx, int input) {
  const tf::Tensor &bytes = ctx->input(input), &splits = ctx->input(input + 1);
  const RecvBuffer received{Data<uint8_t>(bytes), ToVector<int64_t>(splits)};
  const auto unaligned = [](int64_t split) { return split % 8 != 0; };
  if (received.ranks() < 1 || received.splits[0] != 0 ||
      received.splits.back() != bytes.NumElements() ||
      !std::is_sorted(received.splits.begin(), received.splits.end()) ||
      std::any_of(received.splits.begin(), received.splits.end(), unaligned)) {
    FailInvalid("The splits do not divide the bytes into one message for each rank.");
  }
  return received;
}

// Makes an op's first two outputs the buffer that `write` returns.
inline void WriteMessages(tf::OpKernelContext* ctx,
                          const std::function<SendBuffer(const AllocateBytes&)>& write) {
  const SendBuffer buffer = write([ctx](int64_t size) { return Output<uint8_t>(ctx, 0, {size}); });
  std::copy(buffer.splits.begin(), buffer.splits.end(),
            Output<int64_t>(ctx, 1, {buffer.ranks() + 1}));
}

inline absl::Status MessageShapes(InferenceContext* c) {
  for (int i = 0; i < c->num_outputs(); ++i) {
    c->set_output(i, i < 2 ? c->UnknownShapeOfRank(1) : c->UnknownShape());
  }
  return absl::OkStatus();
}

}  // namespace mxrec
