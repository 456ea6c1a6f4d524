// The owner's half of a sharded step. See sharded_update.h.
#include <algorithm>

#include "cc/core/kernels/kernels.h"
#include "cc/core/sharding/gradient_message.h"
#include "cc/core/sharding/message_memory.h"
#include "cc/core/sharding/sharded_update.h"
#include "cc/core/training/gradient_norm.h"

namespace mxrec {
namespace {

using Incoming = GradientMessage<const uint8_t>;

template <class T>
T& Kept(T value, Owners& owners) {
  const auto kept = std::make_shared<T>(std::move(value));
  owners.push_back(kept);
  return *kept;
}

// Points into the message.
std::vector<std::string_view> StringsOf(const Incoming& message) {
  std::vector<std::string_view> strings(message.header->count);
  for (int64_t i = 0, at = 0; i < message.header->count; ++i) {
    const int64_t length = message.lengths[i];
    if (length > message.header->string_bytes - at)
      FailInvalid("The strings from another rank are too short.");
    if (length >= 0)
      strings[i] = {message.text + std::exchange(at, at + length), static_cast<size_t>(length)};
  }
  return strings;
}

const float* SumsOf(const Incoming& message, int dim, Owners& owners, const Workers& workers) {
  if (!message.header->half_width) return reinterpret_cast<const float*>(message.sums);
  const int64_t count = message.header->count;
  const auto wide = reinterpret_cast<float*>(Kept(NewMessage(count * dim * 4), owners).get());
  workers.ForRanges(count, RowsPerTask(dim), [&](int64_t begin, int64_t end) {
    ActiveKernels().widen(RowType::kBFloat16,
                          reinterpret_cast<const uint16_t*>(message.sums) + begin * dim,
                          (end - begin) * dim, wide + begin * dim);
  });
  return wide;
}

// The result points into the message, which must outlive it.
KeyGradient GradientOf(const Incoming& message, const TableStep& step, int rank, int ranks,
                       Owners& owners, const Workers& workers) {
  const GradientHeader& header = *message.header;
  const float* const sums = SumsOf(message, step.ledger->table().dim(), owners, workers);
  KeyGradient lookup{{{Bags::OfWidth(header.count, 1)}, nullptr, nullptr, sums, 1.0f / ranks},
                     message.keys,
                     0,
                     message.times,
                     header.latest,
                     message.occurrences,
                     header.times};
  lookup.all_ids = header.all_ids;
  lookup.shard_keys = header.shard_keys;
  lookup.all_latest = &header.all_latest;
  lookup.in_safe_range = header.in_safe_range;
  if (message.lengths != nullptr) lookup.strings = Kept(StringsOf(message), owners).data();
  if (header.plan == 0) {
    lookup.gradient.rows = Kept(std::vector(header.count, kNoRow), owners).data();
    return lookup;
  }
  const auto served = step.kept != nullptr ? step.kept->ServedTo(rank, header.plan) : nullptr;
  if (!served || static_cast<int64_t>(served->keys.size()) != header.count) {
    MessageCursor<uint8_t>::FailMisfit();
  }
  owners.push_back(served);
  lookup.keys = served->keys.data();
  lookup.gradient.rows = served->rows.data();
  lookup.index_version = served->index_version;
  return lookup;
}

// Each table's gradients from all ranks.
std::vector<MatchedGradients> Unpack(const std::vector<TableStep>& steps,
                                     const RecvBuffer& received, const Workers& workers) {
  std::vector<MatchedGradients> all(steps.size(), {StepOutcome::kNothingToApply});
  for (int rank = 0, ranks = received.size(); rank < ranks; ++rank) {
    MessageCursor cursor(received[rank]);
    for (size_t t = 0; t < steps.size(); ++t) {
      const GradientHeader& header = *cursor.Take<const GradientHeader>(1);
      const Incoming message(cursor, steps[t].ledger->table(), header);
      for (const StepOutcome outcome : {StepOutcome::kApplied, StepOutcome::kNotFinite}) {
        if (header.outcome != static_cast<int64_t>(outcome)) continue;
        if (all[t].outcome != StepOutcome::kNotFinite) all[t].outcome = outcome;
      }
      all[t].gradients.push_back(
          GradientOf(message, steps[t], rank, ranks, all[t].owners, workers));
    }
  }
  return all;
}

}  // namespace

std::vector<StepOutcome> ApplyGradients(const std::vector<TableStep>& steps,
                                        const RecvBuffer& received, const Workers& workers,
                                        const BeforeCommit& before_commit) {
  return ApplyMatched({steps.begin(), steps.end()}, Unpack(steps, received, workers), workers,
                      before_commit);
}

std::vector<double> SquaredNorms(const std::vector<TableStep>& steps, const RecvBuffer& received,
                                 const Workers& workers) {
  return SquaredNormsOfMatched({steps.begin(), steps.end()}, Unpack(steps, received, workers),
                               workers);
}

}  // namespace mxrec
