// Mail (see cc/core/sharding/message_buffer.h) as two neighbouring inputs or outputs: its bytes,
// and its splits.
#pragma once

#include "cc/core/sharding/message_buffer.h"
#include "cc/ops/kernel.h"

namespace mxrec {

inline Inbox ReadMail(tf::OpKernelContext* ctx, int input) {
  const tf::Tensor &bytes = ctx->input(input), &splits = ctx->input(input + 1);
  const int64_t* const first = Data<int64_t>(splits);
  const Inbox inbox{Data<uint8_t>(bytes), {first, first + splits.NumElements()}};
  const auto unaligned = [](int64_t split) { return split % 8 != 0; };
  if (inbox.ranks() < 1 || inbox.splits[0] != 0 || inbox.splits.back() != bytes.NumElements() ||
      !std::is_sorted(inbox.splits.begin(), inbox.splits.end()) ||
      std::any_of(inbox.splits.begin(), inbox.splits.end(), unaligned)) {
    FailInvalid("The splits do not divide the bytes into one message for each rank.");
  }
  return inbox;
}

// Makes an op's first two outputs the mail that `write` returns.
inline void WriteMail(tf::OpKernelContext* ctx,
                      const std::function<Outbox(const AllocateBytes&)>& write) {
  const Outbox outbox = write([ctx](int64_t size) { return Output<uint8_t>(ctx, 0, {size}); });
  std::copy(outbox.splits.begin(), outbox.splits.end(),
            Output<int64_t>(ctx, 1, {outbox.ranks() + 1}));
}

inline absl::Status MailShapes(InferenceContext* c) {
  for (int i = 0; i < c->num_outputs(); ++i) {
    c->set_output(i, i < 2 ? c->UnknownShapeOfRank(1) : c->UnknownShape());
  }
  return absl::OkStatus();
}

}  // namespace mxrec
