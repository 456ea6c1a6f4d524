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
  int64_t string_bytes;
  int64_t all_ids;
};

// One table's share of one message.
template <class Byte>
struct GradientMessage {
  template <class T>
  using Like = std::conditional_t<std::is_const_v<Byte>, const T, T>;

  static int64_t Bytes(const Table& table, const Header& header) {
    const int64_t count = header.count;
    return sizeof(Header) + PaddedBytes<int64_t>(count * (1 + HasTimes(table))) +
           PaddedBytes<uint32_t>(count * HasOccurrences(table)) +
           PaddedBytes<float>(count * table.dim()) +
           PaddedBytes<int32_t>(count * HasStrings(table)) + PaddedBytes<char>(header.string_bytes);
  }
  static bool HasTimes(const Table& table) {
    return table.options().eviction_threshold.has_value();
  }
  static bool HasOccurrences(const Table& table) {
    return table.options().access_threshold > 0 || table.options().when_full == WhenFull::kLfu;
  }
  static bool HasStrings(const Table& table) { return table.options().keeps_strings; }

  // Takes what follows the header.
  GradientMessage(MessageCursor<Byte>& cursor, const Table& table, const Header& header)
      : count(header.count),
        keys(cursor.template Take<Like<int64_t>>(count)),
        times(HasTimes(table) ? cursor.template Take<Like<int64_t>>(count) : nullptr),
        occurrences(HasOccurrences(table) ? cursor.template Take<Like<uint32_t>>(count) : nullptr),
        sums(cursor.template Take<Like<float>>(count, table.dim())),
        lengths(HasStrings(table) ? cursor.template Take<Like<int32_t>>(count) : nullptr),
        text(cursor.template Take<Like<char>>(header.string_bytes)) {}

  int64_t count;
  Like<int64_t>* keys;
  Like<int64_t>* times;
  Like<uint32_t>* occurrences;
  Like<float>* sums;
  Like<int32_t>* lengths;  // of each key's string, or -1
  Like<char>* text;        // the strings, end to end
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
    const std::vector<bool> trained = LeaveOutPadding();
    partition_ = {distinct_, buckets_, [&](int64_t n) { return !trained[n]; }};
    if (GradientMessage<uint8_t>::HasStrings(table_)) FindStrings();
  }

  int64_t ids() const { return CountIds(redeemed_.gradients); }
  int64_t Bytes(int rank) const { return GradientMessage<uint8_t>::Bytes(table_, HeaderFor(rank)); }

  void TakeRoom(MessageCursor<uint8_t>& cursor, int rank) {
    const Header& header = *cursor.Take<Header>(1) = HeaderFor(rank);
    messages_.emplace_back(cursor, table_, header);
  }

  void Write(const Workers& workers) {
    WriteKeys();
    WriteStrings();
    WriteSums(workers);
    for (size_t rank = buckets_; rank < messages_.size(); ++rank) {
      std::memcpy(messages_[rank].keys, messages_[0].keys, Bytes(0) - sizeof(Header));
    }
  }

 private:
  Header HeaderFor(int rank) const {
    return {static_cast<int64_t>(redeemed_.outcome),
            partition_.counts()[rank % buckets_],
            latest_,
            times_,
            string_bytes_[rank % buckets_],
            ids() - left_out_};
  }

  // Gives ids that take no gradient the number kLeftOut. Returns whether each key has any other id.
  std::vector<bool> LeaveOutPadding() {
    std::vector<bool> trained(distinct_.size(), !table_.padding().any());
    for (size_t l = 0; table_.padding().any() && l < numbers_.size(); ++l) {
      const KeyGradient& lookup = redeemed_.gradients[l];
      for (int64_t i = 0; i < lookup.ids(); ++i) {
        if (lookup.gradient.rows[i] == kLeftOut ||
            table_.padding().TakesNoGradient(lookup.keys[i])) {
          numbers_[l][i] = kLeftOut;
          ++left_out_;
        } else {
          trained[numbers_[l][i]] = true;
        }
      }
    }
    return trained;
  }

  void FindStrings() {
    strings_.resize(distinct_.size());
    for (size_t l = 0; l < numbers_.size(); ++l) {
      const KeyGradient& lookup = redeemed_.gradients[l];
      for (int64_t i = 0; lookup.strings != nullptr && i < lookup.ids(); ++i) {
        const Row number = numbers_[l][i];
        if (number == kLeftOut || strings_[number].data() != nullptr) continue;
        strings_[number] = lookup.strings[i];
        string_bytes_[partition_[number].owner] += strings_[number].size();
      }
    }
  }

  void WriteStrings() {
    std::vector<int64_t> written(buckets_);
    for (size_t n = 0; n < strings_.size(); ++n) {
      const auto [bucket, index] = partition_[n];
      if (bucket == KeyPartition::kNowhere) continue;
      const std::string_view text = strings_[n];
      messages_[bucket].lengths[index] = text.data() != nullptr ? text.size() : -1;
      std::copy(text.begin(), text.end(), messages_[bucket].text + written[bucket]);
      written[bucket] += text.size();
    }
  }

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
        if (numbers_[l][i] == kLeftOut) continue;
        const auto [bucket, index] = partition_[numbers_[l][i]];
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
  int64_t left_out_ = 0;
  int64_t latest_ = kNoTimestamp;
  TimeScales times_;
  std::vector<GradientMessage<uint8_t>> messages_;  // for each rank
  std::vector<std::string_view> strings_;           // by number, if the table keeps them
  std::vector<int64_t> string_bytes_ = std::vector<int64_t>(buckets_);
};

// Points into the message.
std::vector<std::string_view> StringsOf(const GradientMessage<const uint8_t>& message,
                                        int64_t bytes) {
  std::vector<std::string_view> strings(message.count);
  for (int64_t i = 0, at = 0; i < message.count; ++i) {
    const int64_t length = message.lengths[i];
    if (length > bytes - at) FailInvalid("The strings from another rank are too short.");
    if (length >= 0)
      strings[i] = {message.text + std::exchange(at, at + length), static_cast<size_t>(length)};
  }
  return strings;
}

// Each table's gradients from all ranks, which borrow the buffer.
std::vector<Ledger::Redeemed> Unpack(const std::vector<TableStep>& steps,
                                     const RecvBuffer& received) {
  std::vector<Ledger::Redeemed> all(steps.size(), {StepOutcome::kNothingToApply});
  int64_t most = 0;
  for (int rank = 0; rank < received.ranks(); ++rank) {
    MessageCursor cursor(received, rank);
    for (size_t t = 0; t < steps.size(); ++t) {
      const Header header = *cursor.Take<const Header>(1);
      const GradientMessage message(cursor, steps[t].ledger->table(), header);
      for (const StepOutcome outcome : {StepOutcome::kApplied, StepOutcome::kNotFinite}) {
        if (header.outcome != static_cast<int64_t>(outcome)) continue;
        if (all[t].outcome != StepOutcome::kNotFinite) all[t].outcome = outcome;
      }
      const BagGradient<float> gradient{{Bags::OfWidth(header.count, 1)},
                                        nullptr,
                                        nullptr,
                                        message.sums,
                                        1.0f / received.ranks()};
      all[t].gradients.push_back({gradient, message.keys, 0, message.times, header.latest,
                                  message.occurrences, header.times});
      all[t].gradients.back().all_ids = header.all_ids;
      most = std::max(most, header.count);
      if (message.lengths == nullptr) continue;
      const auto strings =
          std::make_shared<std::vector<std::string_view>>(StringsOf(message, header.string_bytes));
      all[t].gradients.back().strings = strings->data();
      all[t].owners.push_back(strings);
    }
  }
  const auto unknown = std::make_shared<std::vector<Row>>(most, kNoRow);
  for (Ledger::Redeemed& table : all) {
    table.owners.push_back(unknown);
    for (KeyGradient& lookup : table.gradients) lookup.gradient.rows = unknown->data();
  }
  return all;
}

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
  return Ledger::Apply({steps.begin(), steps.end()}, Unpack(steps, received), workers);
}

std::vector<double> SquaredNorms(const std::vector<TableStep>& steps, const RecvBuffer& received,
                                 const Workers& workers) {
  return Ledger::SquaredNorms({steps.begin(), steps.end()}, Unpack(steps, received), workers);
}

}  // namespace mxrec
