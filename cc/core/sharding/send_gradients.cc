// The asking rank's half of a sharded step. See sharded_update.h.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <optional>

#include "cc/core/pooling/gradient_terms.h"
#include "cc/core/pooling/row_groups.h"
#include "cc/core/sharding/gradient_message.h"
#include "cc/core/sharding/sharded_update.h"

namespace mxrec {
namespace {

using Outgoing = GradientMessage<uint8_t>;

constexpr int64_t kCachedFloats = 1 << 19;  // about what a core's cache holds

// The gradients of all of a step's lookups of one table, by distinct key.
class KeySums {
 public:
  KeySums(const TableStep& step, const StepContext& context, int ranks)
      : table_(step.ledger->table()),
        matched_(step.ledger->Take(step.tickets, context)),
        lookups_(matched_.gradients),
        half_width_(step.half_width),
        shard_keys_(step.replicated ? 0 : table_.stats().keys),
        string_bytes_(step.replicated ? 1 : ranks) {
    if (lookups_.size() == 1 && step.kept != nullptr && !step.replicated) {
      plan_ = step.kept->Own(lookups_[0].index_version);
    }
    keyless_ = plan_ != nullptr && plan_->owners() == ranks;
    if (!keyless_) Plan(string_bytes_.size());
    for (const KeyGradient& lookup : lookups_) {
      latest_ = std::max(latest_, lookup.latest);
      times_.Add(lookup.AllTimes());
      if (Outgoing::HasTimes(table_)) lookup.AddTimesTo(all_latest_);
      CountLeftOut(lookup);
    }
    if (Outgoing::HasStrings(table_)) FindStrings();
  }

  int64_t ids() const { return CountIds(lookups_); }
  int64_t Bytes(int rank) const { return Outgoing::Bytes(table_, HeaderFor(rank)); }

  void TakeRoom(MessageCursor<uint8_t>& cursor, int rank) {
    GradientHeader& header = *cursor.Take<GradientHeader>(1) = HeaderFor(rank);
    messages_.emplace_back(cursor, table_, header);
  }

  void Write(const Workers& workers) {
    WriteKeys();
    WriteUse();
    WriteStrings();
    const bool fits_in_cache = ids() * (table_.dim() + 8) <= kCachedFloats;
    const bool may_have_long_sum = ids() - left_out_ - plan_->size() >= kLongSum;
    (fits_in_cache && !may_have_long_sum) ? ScatterSums() : MergeSums(workers);
    for (const Outgoing& message : messages_) message.header->in_safe_range = in_safe_range_;
    for (size_t rank = plan_->owners(); rank < messages_.size(); ++rank) {
      std::memcpy(messages_[rank].header, messages_[0].header, Bytes(0));
    }
  }

 private:
  // Makes each lookup's rows the numbers of a new plan.
  void Plan(int owners) {
    std::vector<RoutingPlan::Ids> lists;
    for (const KeyGradient& lookup : lookups_) {
      Row* const numbers = numbers_.emplace_back(Uninitialized<Row>(lookup.ids())).get();
      lists.push_back({lookup.keys, lookup.ids(), numbers});
    }
    const Padding& padding = table_.padding();
    const auto untrained = [&](size_t l) {
      const auto [keys, count, numbers] = lists[l];
      for (int64_t i = 0; i < count; ++i) {
        if (lookups_[l].gradient.rows[i] == kLeftOut || padding.TakesNoGradient(keys[i]))
          numbers[i] = kLeftOut;
      }
    };
    const RoutingPlan::LeaveOut leave_out = untrained;
    plan_ = std::make_shared<RoutingPlan>(lists, owners, padding.any() ? &leave_out : nullptr);
    for (size_t l = 0; l < lists.size(); ++l) lookups_[l].gradient.rows = lists[l].numbers;
  }

  void CountLeftOut(const KeyGradient& lookup) {
    const Row *const numbers = lookup.gradient.rows, count = plan_->size();
    uint32_t left_out = 0, unnumbered = 0;
    for (int64_t i = 0, ids = lookup.ids(); i < ids; ++i) {
      left_out += numbers[i] == kLeftOut;
      unnumbered += numbers[i] >= count;
    }
    if (unnumbered > left_out) FailStrayRow(count);
    left_out_ += left_out;
  }

  GradientHeader HeaderFor(int rank) const {
    const int owner = rank % plan_->owners();
    return {static_cast<int64_t>(matched_.outcome),
            plan_->Count(owner),
            keyless_ ? plan_->id() : 0,
            latest_,
            times_,
            all_latest_,
            string_bytes_[owner],
            ids() - left_out_,
            shard_keys_,
            half_width_,
            false};
  }

  // Calls use(lookup, i, number) for each id that takes a gradient.
  template <class Use>
  void ForEachId(Use use) const {
    for (const KeyGradient& lookup : lookups_) {
      for (int64_t i = 0, ids = lookup.ids(); i < ids; ++i) {
        if (lookup.gradient.rows[i] != kLeftOut) use(lookup, i, lookup.gradient.rows[i]);
      }
    }
  }

  // Copies each owner's part of an array that goes by number.
  template <class T>
  void Deal(const std::vector<T>& all, T* Outgoing::* array) const {
    for (int owner = 0; owner < plan_->owners(); ++owner) {
      std::copy_n(all.data() + plan_->Start(owner), plan_->Count(owner), messages_[owner].*array);
    }
  }

  void WriteKeys() const {
    if (!keyless_) Deal(plan_->keys(), &Outgoing::keys);
  }

  void WriteUse() const {
    if (Outgoing::HasTimes(table_)) {
      std::vector<int64_t> times(plan_->size(), kNoTimestamp);
      ForEachId([&](const KeyGradient& lookup, int64_t i, Row number) {
        times[number] = std::max(times[number], lookup.Time(i));
      });
      Deal(times, &Outgoing::times);
    }
    if (Outgoing::HasOccurrences(table_)) {
      std::vector<uint32_t> occurrences(plan_->size());
      ForEachId([&](const KeyGradient& lookup, int64_t i, Row number) {
        occurrences[number] += lookup.Occurrences(i);
      });
      Deal(occurrences, &Outgoing::occurrences);
    }
  }

  void FindStrings() {
    strings_.resize(plan_->size());
    ForEachId([&](const KeyGradient& lookup, int64_t i, Row number) {
      if (lookup.strings == nullptr || strings_[number].data() != nullptr) return;
      strings_[number] = lookup.strings[i];
      string_bytes_[plan_->OwnerAt(number)] += strings_[number].size();
    });
  }

  void WriteStrings() const {
    for (int owner = 0; !strings_.empty() && owner < plan_->owners(); ++owner) {
      char* next = messages_[owner].text;
      for (int64_t i = 0; i < plan_->Count(owner); ++i) {
        const std::string_view text = strings_[plan_->Start(owner) + i];
        messages_[owner].lengths[i] = text.data() != nullptr ? text.size() : -1;
        next = std::copy(text.begin(), text.end(), next);
      }
    }
  }

  // `sums` may lie at `to` already.
  void Put(const float* sums, int floats, uint8_t* to) {
    if (floats == 0) return;
    // Half of the limit leaves room for rounding.
    if (!kernels_.all_within(sums, floats, SafeRange::kGradient / 2)) in_safe_range_ = false;
    if (half_width_) {
      kernels_.round_to_16_bits(RowType::kBFloat16, sums, floats, reinterpret_cast<uint16_t*>(to));
    } else if (static_cast<const void*>(sums) != to) {
      std::memcpy(to, sums, floats * sizeof(float));
    }
  }

  // Adds the terms in the order of their ids, without a sort. One sum more takes what is left out.
  void ScatterSums() {
    const int dim = table_.dim();
    const Row count = plan_->size();
    const AlignedFloats sums = UninitializedFloats((count + 1) * dim);
    std::fill_n(sums.get(), (count + 1) * dim, 0);
    for (const KeyGradient& lookup : lookups_) {
      const Row* const rows = lookup.gradient.rows;
      std::vector<Row> numbers(left_out_ > 0 ? lookup.ids() : 0);
      for (size_t i = 0; i < numbers.size(); ++i) numbers[i] = std::min(rows[i], count);
      const GradientTerms terms(lookup.gradient, dim, {});
      kernels_.scatter(terms.For(left_out_ > 0 ? numbers.data() : rows, nullptr, lookup.ids()),
                       sums.get());
    }
    for (int owner = 0; owner < plan_->owners(); ++owner) {
      Put(&sums[plan_->Start(owner) * dim], plan_->Count(owner) * dim, messages_[owner].sums);
    }
  }

  // Sums straight into the messages, in blocks that are still in cache when they are checked.
  void MergeSums(const Workers& workers) {
    const int dim = table_.dim();
    std::vector<BagGradient<float>> gradients;
    for (const KeyGradient& lookup : lookups_) gradients.push_back(lookup.gradient);
    const NumberedGroups groups(gradients, dim, plan_->size());
    const auto merge = std::get<MergeKernel<float>>(kernels_.merge);
    workers.ForRanges(plan_->size(), RowsPerTask(dim), [&](int64_t begin, int64_t end) {
      alignas(kCacheLine) float wide[kMaxTableDim];
      while (begin < end) {
        const int owner = plan_->OwnerAt(begin);
        const int64_t stop = std::min({end, begin + kMaxTableDim / dim, plan_->Start(owner + 1)});
        uint8_t* const to =
            messages_[owner].sums + (begin - plan_->Start(owner)) * WireBytes(dim, half_width_);
        float* const sums = half_width_ ? wide : reinterpret_cast<float*>(to);
        merge(groups.Of(begin, stop), sums);
        Put(sums, (stop - begin) * dim, to);
        begin = stop;
      }
    });
  }

  const Kernels& kernels_ = ActiveKernels();
  const Table& table_;
  const MatchedGradients matched_;
  std::vector<KeyGradient> lookups_;  // whose rows are the plan's numbers
  const bool half_width_;
  const int64_t shard_keys_;
  std::vector<int64_t> string_bytes_;  // for each owner
  std::shared_ptr<const RoutingPlan> plan_;
  bool keyless_;
  std::vector<Buffer<Row>> numbers_;  // of a new plan, for each lookup
  int64_t left_out_ = 0;
  int64_t latest_ = kNoTimestamp;
  TimeScales times_;
  LatestTimes all_latest_{table_.options().eviction_threshold.value_or(0)};
  std::atomic<bool> in_safe_range_{true};
  std::vector<std::string_view> strings_;  // by number, if the table keeps them
  std::vector<Outgoing> messages_;         // for each rank
};

}  // namespace

SendBuffer SendGradients(const std::vector<TableStep>& steps, const StepContext& context, int ranks,
                         const AllocateMessage& allocate, const Workers& workers) {
  std::vector<std::optional<KeySums>> sums(steps.size());
  workers.For(steps.size(), [&](int64_t t) { sums[t].emplace(steps[t], context, ranks); });
  std::vector<int64_t> sizes(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    for (const auto& table : sums) sizes[rank] += table->Bytes(rank);
  }
  const SendBuffer buffer = AllocateForEachRank(sizes, allocate);
  for (int rank = 0; rank < ranks; ++rank) {
    MessageCursor cursor(buffer[rank]);
    for (auto& table : sums) table->TakeRoom(cursor, rank);
  }
  workers.Share(
      sums.size(), [&](int64_t t) { return sums[t]->ids(); },
      [&](int64_t t, const Workers& own) { sums[t]->Write(own); });
  return buffer;
}

}  // namespace mxrec
