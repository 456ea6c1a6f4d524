#include "cc/core/sharding/sharded_update.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "cc/core/pooling/row_groups.h"
#include "cc/core/pooling/row_sums.h"
#include "cc/core/sharding/key_partition.h"

namespace mxrec {
namespace {

struct Header {
  int64_t outcome;
  int64_t count;
  int64_t latest;
  TimeScales times;
};

// One table's share of one message.
template <class Byte>
struct GradientMessage {
  template <class T>
  using Like = std::conditional_t<std::is_const_v<Byte>, const T, T>;

  static int64_t Bytes(const Table& table, int64_t count) {
    return sizeof(Header) + PaddedBytes<int64_t>(count * (1 + HasTimes(table))) +
           PaddedBytes<uint32_t>(count * HasOccurrences(table)) +
           PaddedBytes<float>(count * table.dim());
  }
  static bool HasTimes(const Table& table) {
    return table.options().eviction_threshold.has_value();
  }
  static bool HasOccurrences(const Table& table) { return table.options().access_threshold > 0; }

  // Takes what follows the header.
  GradientMessage(MessageCursor<Byte>& cursor, const Table& table, int64_t count)
      : keys(cursor.template Take<Like<int64_t>>(count)),
        times(HasTimes(table) ? cursor.template Take<Like<int64_t>>(count) : nullptr),
        occurrences(HasOccurrences(table) ? cursor.template Take<Like<uint32_t>>(count) : nullptr),
        sums(cursor.template Take<Like<float>>(count, table.dim())) {}

  Like<int64_t>* keys;
  Like<int64_t>* times;
  Like<uint32_t>* occurrences;
  Like<float>* sums;
};

// The gradients of all of a step's lookups of one table, by distinct key.
class KeySums {
 public:
  KeySums(const TableStep& step, const StepContext& context, int ranks)
      : table_(step.ledger->table()),
        redeemed_(step.ledger->Take(step.tickets, context)),
        buckets_(step.replicated ? 1 : ranks),
        distinct_(CheckedIdCount(ids())) {
    for (const KeyGradient& lookup : redeemed_.gradients) {
      distinct_.Add(lookup.keys, lookup.ids(), numbers_.emplace_back(lookup.ids()).data());
      latest_ = std::max(latest_, lookup.latest);
      times_.Add(lookup.AllTimes());
    }
    partition_ = {distinct_, buckets_,
                  [&](int64_t key) { return table_.padding().TakesNoGradient(key); }};
  }

  int64_t ids() const { return CountIds(redeemed_.gradients); }
  int64_t Bytes(int rank) const {
    return GradientMessage<uint8_t>::Bytes(table_, partition_.counts()[rank % buckets_]);
  }

  void TakeRoom(MessageCursor<uint8_t>& cursor, int rank) {
    const int64_t count = partition_.counts()[rank % buckets_];
    *cursor.Take<Header>(1) = {static_cast<int64_t>(redeemed_.outcome), count, latest_, times_};
    messages_.emplace_back(cursor, table_, count);
  }

  void Write(const Workers& workers) {
    WriteKeys();
    WriteSums(workers);
    for (size_t rank = buckets_; rank < messages_.size(); ++rank) {
      std::memcpy(messages_[rank].keys, messages_[0].keys, Bytes(0) - sizeof(Header));
    }
  }

 private:
  void WriteKeys() {
    for (int64_t n = 0; n < distinct_.size(); ++n) {
      const auto [bucket, index] = partition_[n];
      if (bucket == KeyPartition::kNowhere) continue;
      const GradientMessage<uint8_t>& message = messages_[bucket];
      message.keys[index] = distinct_[n];
      if (message.times != nullptr) message.times[index] = kNoTimestamp;
      if (message.occurrences != nullptr) message.occurrences[index] = 0;
    }
    if (messages_[0].times == nullptr && messages_[0].occurrences == nullptr) return;
    for (size_t l = 0; l < numbers_.size(); ++l) {
      const KeyGradient& lookup = redeemed_.gradients[l];
      for (int64_t i = 0; i < lookup.ids(); ++i) {
        const auto [bucket, index] = partition_[numbers_[l][i]];
        if (bucket == KeyPartition::kNowhere) continue;
        const GradientMessage<uint8_t>& message = messages_[bucket];
        if (message.times) message.times[index] = std::max(message.times[index], lookup.Time(i));
        if (message.occurrences) message.occurrences[index] += lookup.Occurrences(i);
      }
    }
  }

  // A key's number serves as its row.
  void WriteSums(const Workers& workers) {
    const int64_t dim = table_.dim();
    const auto put = [&](Row number, const float* sum) {
      const auto [bucket, index] = partition_[number];
      std::copy_n(sum, dim, messages_[bucket].sums + index * dim);
    };
    std::vector<BagGradient<float>> gradients;
    for (size_t l = 0; l < numbers_.size(); ++l) {
      for (Row& number : numbers_[l])
        number = partition_[number].owner == KeyPartition::kNowhere ? kLeftOut : number;
      gradients.emplace_back(redeemed_.gradients[l].gradient).rows = numbers_[l].data();
    }
    if (const auto summed = RowSums::IfSuited(gradients, dim, distinct_.size())) {
      for (const Item row : summed->rows()) put(row.row, summed->sums() + row.index * dim);
      return;
    }
    RowGroups<float> groups(gradients, dim, distinct_.size(), workers);
    const auto merge = std::get<MergeKernel<float>>(ActiveKernels().merge);
    workers.For(groups.parts(), [&](int64_t part) {
      const Runs<float> runs = groups.Sort(part);
      const Buffer<float> sums = Uninitialized<float>(runs.count * dim);
      merge(runs, sums.get());
      for (int64_t r = 0; r < runs.count; ++r) put(runs.runs[r].row, &sums[r * dim]);
    });
  }

  const Table& table_;
  const Ledger::Redeemed redeemed_;
  const int buckets_;
  DistinctKeys distinct_;
  std::vector<std::vector<Row>> numbers_;  // for each lookup
  KeyPartition partition_;
  int64_t latest_ = kNoTimestamp;
  TimeScales times_;
  std::vector<GradientMessage<uint8_t>> messages_;  // for each rank
};

}  // namespace

SendBuffer SendGradients(const std::vector<TableStep>& steps, const StepContext& context, int ranks,
                         const AllocateBytes& allocate, const Workers& workers) {
  std::vector<std::optional<KeySums>> sums(steps.size());
  workers.For(steps.size(), [&](int64_t t) { sums[t].emplace(steps[t], context, ranks); });
  std::vector<int64_t> sizes(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    for (const auto& table : sums) sizes[rank] += table->Bytes(rank);
  }
  const SendBuffer buffer = NewSendBuffer(sizes, allocate);
  for (int rank = 0; rank < ranks; ++rank) {
    MessageCursor cursor(buffer, rank);
    for (auto& table : sums) table->TakeRoom(cursor, rank);
  }
  workers.Share(
      sums.size(), [&](int64_t t) { return sums[t]->ids(); },
      [&](int64_t t, const Workers& own) { sums[t]->Write(own); });
  return buffer;
}

std::vector<StepOutcome> ApplyGradients(const std::vector<TableStep>& steps,
                                        const RecvBuffer& received, const Workers& workers) {
  std::vector<StepOutcome> outcomes(steps.size(), StepOutcome::kNothingToApply);
  std::vector<std::vector<KeyGradient>> gradients(steps.size());
  std::vector<int64_t> ids(steps.size());
  for (int rank = 0; rank < received.ranks(); ++rank) {
    MessageCursor cursor(received, rank);
    for (size_t t = 0; t < steps.size(); ++t) {
      const Header header = *cursor.Take<const Header>(1);
      const GradientMessage message(cursor, steps[t].ledger->table(), header.count);
      for (const StepOutcome outcome : {StepOutcome::kApplied, StepOutcome::kNotFinite}) {
        if (header.outcome != static_cast<int64_t>(outcome)) continue;
        if (outcomes[t] != StepOutcome::kNotFinite) outcomes[t] = outcome;
      }
      const BagGradient<float> gradient{{Bags::OfWidth(header.count, 1)},
                                        nullptr,
                                        nullptr,
                                        message.sums,
                                        1.0f / received.ranks()};
      gradients[t].push_back({gradient, message.keys, 0, message.times, header.latest,
                              message.occurrences, header.times});
      ids[t] += header.count;
    }
  }
  const std::vector<Row> unknown(*std::max_element(ids.begin(), ids.end()), kNoRow);
  std::vector<Table::Update> updates;
  for (size_t t = 0; t < steps.size(); ++t) {
    if (outcomes[t] != StepOutcome::kApplied) continue;
    for (KeyGradient& lookup : gradients[t]) lookup.gradient.rows = unknown.data();
    updates.push_back({&steps[t].ledger->table(), &gradients[t], steps[t].learning_rate,
                       steps[t].decays, &outcomes[t]});
  }
  Table::ApplyAll(std::move(updates), workers);
  for (size_t t = 0; t < steps.size(); ++t) steps[t].ledger->Count(outcomes[t]);
  return outcomes;
}

}  // namespace mxrec
