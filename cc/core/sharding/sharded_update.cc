#include "cc/core/sharding/sharded_update.h"

#include <algorithm>
#include <cstring>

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
struct Parcel {
  template <class T>
  using Like = std::conditional_t<std::is_const_v<Byte>, const T, T>;

  static int64_t Bytes(const Table& table, int64_t count) {
    return sizeof(Header) + MailBytes<int64_t>(count * (1 + HasTimes(table))) +
           MailBytes<uint32_t>(count * HasOccurrences(table)) +
           MailBytes<float>(count * table.dim());
  }
  static bool HasTimes(const Table& table) {
    return table.options().eviction_threshold.has_value();
  }
  static bool HasOccurrences(const Table& table) { return table.options().access_threshold > 0; }

  // Takes what follows the header.
  Parcel(Letter<Byte>& letter, const Table& table, int64_t count)
      : keys(letter.template Take<Like<int64_t>>(count)),
        times(HasTimes(table) ? letter.template Take<Like<int64_t>>(count) : nullptr),
        occurrences(HasOccurrences(table) ? letter.template Take<Like<uint32_t>>(count) : nullptr),
        sums(letter.template Take<Like<float>>(count, table.dim())) {}

  Like<int64_t>* keys;
  Like<int64_t>* times;
  Like<uint32_t>* occurrences;
  Like<float>* sums;
};

// The gradients of all of a step's lookups of one table, by distinct key.
class KeySums {
 public:
  KeySums(const SharedStep& step, const StepContext& context, int ranks)
      : table_(step.ledger->table()),
        redeemed_(step.ledger->Take(step.tickets, context)),
        buckets_(step.replicated ? 1 : ranks),
        distinct_(Ids(redeemed_.gradients)) {
    for (const KeyGradient& lookup : redeemed_.gradients) {
      distinct_.Add(lookup.keys, lookup.ids(), numbers_.emplace_back(lookup.ids()).data());
      latest_ = std::max(latest_, lookup.latest);
      times_.Add(lookup.AllTimes());
    }
    seats_ = {distinct_, buckets_,
              [&](int64_t key) { return table_.padding().TakesNoGradient(key); }};
  }

  int64_t ids() const { return Ids(redeemed_.gradients); }
  int64_t Bytes(int rank) const {
    return Parcel<uint8_t>::Bytes(table_, seats_.counts()[rank % buckets_]);
  }

  void TakeRoom(Letter<uint8_t>& letter, int rank) {
    const int64_t count = seats_.counts()[rank % buckets_];
    *letter.Take<Header>(1) = {static_cast<int64_t>(redeemed_.outcome), count, latest_, times_};
    parcels_.emplace_back(letter, table_, count);
  }

  void Write(const Workers& workers) {
    WriteKeys();
    WriteSums(workers);
    for (size_t rank = buckets_; rank < parcels_.size(); ++rank) {
      std::memcpy(parcels_[rank].keys, parcels_[0].keys, Bytes(0) - sizeof(Header));
    }
  }

 private:
  static int64_t Ids(const std::vector<KeyGradient>& lookups) {
    int64_t ids = 0;
    for (const KeyGradient& lookup : lookups) ids += lookup.ids();
    return Bags::OfWidth(ids, 1).ids();
  }

  void WriteKeys() {
    for (int64_t n = 0; n < distinct_.size(); ++n) {
      const auto [bucket, index] = seats_[n];
      if (bucket == Seats::kNowhere) continue;
      const Parcel<uint8_t>& parcel = parcels_[bucket];
      parcel.keys[index] = distinct_[n];
      if (parcel.times != nullptr) parcel.times[index] = kNoTimestamp;
      if (parcel.occurrences != nullptr) parcel.occurrences[index] = 0;
    }
    if (parcels_[0].times == nullptr && parcels_[0].occurrences == nullptr) return;
    for (size_t l = 0; l < numbers_.size(); ++l) {
      const KeyGradient& lookup = redeemed_.gradients[l];
      for (int64_t i = 0; i < lookup.ids(); ++i) {
        const auto [bucket, index] = seats_[numbers_[l][i]];
        if (bucket == Seats::kNowhere) continue;
        const Parcel<uint8_t>& parcel = parcels_[bucket];
        if (parcel.times) parcel.times[index] = std::max(parcel.times[index], lookup.Time(i));
        if (parcel.occurrences) parcel.occurrences[index] += lookup.Occurrences(i);
      }
    }
  }

  // A key's number serves as its row.
  void WriteSums(const Workers& workers) {
    const int64_t dim = table_.dim();
    const auto post = [&](Row number, const float* sum) {
      const auto [bucket, index] = seats_[number];
      std::copy_n(sum, dim, parcels_[bucket].sums + index * dim);
    };
    std::vector<BagGradient<float>> gradients;
    for (size_t l = 0; l < numbers_.size(); ++l) {
      for (Row& number : numbers_[l])
        number = seats_[number].owner == Seats::kNowhere ? kLeftOut : number;
      gradients.emplace_back(redeemed_.gradients[l].gradient).rows = numbers_[l].data();
    }
    if (const auto summed = RowSums::IfSuited(gradients, dim, distinct_.size())) {
      for (const Item row : summed->rows()) post(row.row, summed->sums() + row.index * dim);
      return;
    }
    RowGroups<float> groups(gradients, dim, distinct_.size(), workers);
    const auto merge = std::get<MergeKernel<float>>(ActiveKernels().merge);
    workers.For(groups.parts(), [&](int64_t part) {
      const Runs<float> runs = groups.Sort(part);
      const Buffer<float> sums = Uninitialized<float>(runs.count * dim);
      merge(runs, sums.get());
      for (int64_t r = 0; r < runs.count; ++r) post(runs.runs[r].row, &sums[r * dim]);
    });
  }

  const Table& table_;
  const Ledger::Redeemed redeemed_;
  const int buckets_;
  DistinctKeys distinct_;
  std::vector<std::vector<Row>> numbers_;  // for each lookup
  Seats seats_;
  int64_t latest_ = kNoTimestamp;
  TimeScales times_;
  std::vector<Parcel<uint8_t>> parcels_;  // for each rank
};

}  // namespace

Outbox SendGradients(const std::vector<SharedStep>& steps, const StepContext& context, int ranks,
                     const AllocateBytes& allocate, const Workers& workers) {
  std::vector<std::optional<KeySums>> sums(steps.size());
  workers.For(steps.size(), [&](int64_t t) { sums[t].emplace(steps[t], context, ranks); });
  std::vector<int64_t> sizes(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    for (const auto& table : sums) sizes[rank] += table->Bytes(rank);
  }
  const Outbox outbox = NewOutbox(sizes, allocate);
  for (int rank = 0; rank < ranks; ++rank) {
    Letter letter(outbox, rank);
    for (auto& table : sums) table->TakeRoom(letter, rank);
  }
  workers.Share(
      sums.size(), [&](int64_t t) { return sums[t]->ids(); },
      [&](int64_t t, const Workers& own) { sums[t]->Write(own); });
  return outbox;
}

std::vector<Ledger::Outcome> ApplyGradients(const std::vector<SharedStep>& steps,
                                            const Inbox& inbox, const Workers& workers) {
  using Outcome = Ledger::Outcome;
  std::vector<Outcome> outcomes(steps.size(), Outcome::kNothingToApply);
  std::vector<std::vector<KeyGradient>> gradients(steps.size());
  std::vector<int64_t> ids(steps.size());
  for (int rank = 0; rank < inbox.ranks(); ++rank) {
    Letter letter(inbox, rank);
    for (size_t t = 0; t < steps.size(); ++t) {
      const Header header = *letter.Take<const Header>(1);
      const Parcel parcel(letter, steps[t].ledger->table(), header.count);
      for (const Outcome outcome : {Outcome::kApplied, Outcome::kNotFinite}) {
        if (header.outcome != static_cast<int64_t>(outcome)) continue;
        if (outcomes[t] != Outcome::kNotFinite) outcomes[t] = outcome;
      }
      const BagGradient<float> gradient{
          {Bags::OfWidth(header.count, 1)}, nullptr, nullptr, parcel.sums, 1.0f / inbox.ranks()};
      gradients[t].push_back({gradient, parcel.keys, 0, parcel.times, header.latest,
                              parcel.occurrences, header.times});
      ids[t] += header.count;
    }
  }
  const std::vector<Row> unknown(*std::max_element(ids.begin(), ids.end()), kNoRow);
  std::vector<Table::Update> updates;
  for (size_t t = 0; t < steps.size(); ++t) {
    if (outcomes[t] != Outcome::kApplied) continue;
    for (KeyGradient& lookup : gradients[t]) lookup.gradient.rows = unknown.data();
    updates.push_back({&steps[t].ledger->table(), &gradients[t], steps[t].learning_rate,
                       steps[t].decays, &outcomes[t]});
  }
  Table::ApplyAll(std::move(updates), workers);
  for (size_t t = 0; t < steps.size(); ++t) steps[t].ledger->Count(outcomes[t]);
  return outcomes;
}

}  // namespace mxrec
