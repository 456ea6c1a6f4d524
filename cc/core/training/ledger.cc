#include "cc/core/training/ledger.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <utility>

#include "cc/core/base/error.h"
#include "cc/core/kernels/kernels.h"

namespace mxrec {

void ScaleGradient(BagGradient<float>& gradient, double factor, int dim, Owners& owners) {
  // A dynamic loss scale can climb to 2^127, whose inverse is flushed to zero as a float. A factor
  // near that is applied to a copy of the upstream gradient instead, in double.
  if (std::abs(factor) > 0x1p-64) {
    gradient.scale = factor;
    return;
  }
  const auto copy = std::make_shared<std::vector<float>>();
  for (int64_t bag = 0; bag < gradient.reduction.bags.count(); ++bag) {
    for (int d = 0; d < dim; ++d) copy->push_back(gradient.Upstream(bag, dim)[d] * factor);
  }
  gradient.upstream = copy->data();
  gradient.stride = 0;
  gradient.most_upstream = INFINITY;
  owners.push_back(copy);
}

Ledger::Ledger(Table& table, int64_t max_bytes) : table_(table), max_bytes_(max_bytes) {
  // Tables start at different codes, so that one refuses the tickets of another.
  static std::atomic<uint64_t> ledgers{0};
  generations_.fill(Mix64(std::hash<std::string>()(table.name()) + ledgers++));
}

void Ledger::Drop(int slot) {
  const auto found = entries_.find(slot);
  if (found == entries_.end()) return;
  bytes_ -= found->second.bytes;
  entries_.erase(found);
}

void Ledger::DropOldest() {
  Drop(std::min_element(entries_.begin(), entries_.end(), [](const auto& a, const auto& b) {
         return a.second.serial < b.second.serial;
       })->first);
}

void Ledger::Record(const KeyGradient& gradient, std::shared_ptr<const void> owner, int64_t bytes,
                    float* ticket) {
  std::fill_n(ticket, kTicketSize, 0);
  if (!table_.IsFinite(gradient)) {
    ticket[0] = NAN;
    return;
  }
  const std::lock_guard lock(mutex_);
  while (entries_.size() == kTicketSlots || (!entries_.empty() && bytes_ + bytes > max_bytes_)) {
    DropOldest();
  }
  while (entries_.count(cursor_) > 0) cursor_ = (cursor_ + 1) % kTicketSlots;
  const int slot = std::exchange(cursor_, (cursor_ + 1) % kTicketSlots);
  entries_[slot] = {gradient, std::move(owner), bytes, ++recorded_, applied_};
  bytes_ += bytes;
  entries_[slot].generation = generations_[slot] = NextGeneration(generations_[slot]);
  WriteSlot(ticket, slot, generations_[slot]);
}

void Ledger::AddStrings(const float* ticket, const std::vector<std::string_view>& strings,
                        std::shared_ptr<const void> owner, int64_t bytes) {
  const std::lock_guard lock(mutex_);
  // A gradient that was not finite, or has been dropped since, has no entry.
  for (auto& [slot, entry] : entries_) {
    if (!HasUnscaledCode(ticket, slot, entry.generation)) continue;
    if (entry.gradient.ids() != static_cast<int64_t>(strings.size())) {
      FailInvalid("Table '", table_.name(), "' needs a string for each id of a gradient.");
    }
    entry.gradient.strings = strings.data();
    entry.strings_owner = owner;
    entry.bytes += bytes;
    bytes_ += bytes;
  }
}

void Ledger::FailUnknownTicket() const {
  Fail(Error::Code::kFailedPrecondition, "Table '", table_.name(),
       "' was given a gradient that it does not hold: it has expired, was applied already, belongs "
       "to another variable, or was changed by more than scaling and adding. Apply each gradient "
       "once, soon after computing it. A table holds ",
       kTicketSlots, " unapplied gradients, for ", kMaxAge, " steps, within ", max_bytes_,
       " bytes; mxrec.init(max_pending_bytes=...) raises the last.");
}

MatchedGradients Ledger::Take(const float* tickets, const StepContext& context) {
  const std::lock_guard lock(mutex_);
  MatchedGradients matched = Match(tickets, context);
  FinishStep(matched);
  return matched;
}

std::optional<std::vector<Ledger::WeightedEntry>> Ledger::Find(const float* ticket) const {
  std::vector<WeightedEntry> weighted;
  for (int slot = NextUsedSlot(ticket, 0); slot < kTicketSlots;
       slot = NextUsedSlot(ticket, slot + 1)) {
    const auto found = entries_.find(slot);
    if (found == entries_.end()) return std::nullopt;
    const std::optional<double> weight = ReadWeight(ticket, slot, found->second.generation);
    if (!weight) return std::nullopt;
    weighted.push_back({slot, &found->second, *weight});
  }
  // Slot numbers wrap around, so sums are reproducible only in the order of recording.
  std::sort(weighted.begin(), weighted.end(), [](const WeightedEntry& a, const WeightedEntry& b) {
    return a.entry->serial < b.entry->serial;
  });
  return weighted;
}

void Ledger::Discard(const float* ticket) {
  const std::lock_guard lock(mutex_);
  for (const WeightedEntry& weighted : Find(ticket).value_or(std::vector<WeightedEntry>()))
    Drop(weighted.slot);
}

void Ledger::CheckUnclipped(const float* ticket) const {
  for (const auto& [slot, entry] : entries_) {
    const BadClipping clipping = DetectClipping(ticket, slot);
    if (clipping == BadClipping::kNone) continue;
    if (clipping == BadClipping::kByUnknownNorm) {
      Fail(Error::Code::kFailedPrecondition, "The gradient of table '", table_.name(),
           "' was clipped by an optimizer that lies inside another, where its norm is not known. ",
           "Set clipnorm or global_clipnorm on the optimizer instead.");
    }
    Fail(Error::Code::kFailedPrecondition, "The gradient of table '", table_.name(),
         "' was clipped or changed value by value, which cannot reach its rows. Set clipvalue on "
         "the optimizer instead, or clip by a norm.");
  }
}

MatchedGradients Ledger::Match(const float* tickets, const StepContext& context) {
  if (!ActiveKernels().all_finite(tickets, kTicketSize)) return {StepOutcome::kNotFinite};
  CheckUnclipped(tickets);
  const std::optional<std::vector<WeightedEntry>> weighted = Find(tickets);
  if (!weighted) FailUnknownTicket();

  if (weighted->empty()) {
    // The tickets are zeros while an optimizer accumulates. The gradients that were recorded since
    // its last call belong to this step.
    for (auto& [slot, entry] : entries_) {
      if (context.accumulation_steps == 1 || entry.loss_scale != 0) continue;
      entry.loss_scale = context.loss_scale;
      entry.dynamic_scaler = context.dynamic_scaler;
    }
    return {StepOutcome::kNothingToApply};
  }

  MatchedGradients matched{StepOutcome::kApplied};
  for (const auto& [slot, entry, weight] : *weighted) {
    double loss_scale = context.loss_scale;
    if (context.dynamic_scaler != 0 && entry->loss_scale != 0) {
      if (entry->dynamic_scaler && entry->dynamic_scaler != context.dynamic_scaler) {
        Fail(Error::Code::kFailedPrecondition, "Table '", table_.name(),
             "' is trained by two accumulating optimizers, and cannot tell which loss scale a "
             "gradient had. Apply each optimizer's gradients before computing the other's.");
      }
      loss_scale = entry->loss_scale;
    }
    matched.slots.push_back(slot);
    matched.owners.insert(matched.owners.end(), {entry->owner, entry->strings_owner});
    ScaleGradient(matched.gradients.emplace_back(entry->gradient).gradient,
                  weight / (loss_scale * context.accumulation_steps), table_.dim(), matched.owners);
  }
  return matched;
}

void Ledger::FinishStep(const MatchedGradients& matched) {
  if (matched.outcome != StepOutcome::kApplied) return;
  ++applied_;
  for (const int slot : matched.slots) Drop(slot);
  for (auto next = entries_.begin(); next != entries_.end();) {
    const auto& [slot, entry] = *next++;
    if (applied_ - entry.recorded_at >= kMaxAge) Drop(slot);
  }
}

void Ledger::Restore(Entries::node_type saved) {
  Drop(saved.key());
  Entry& entry = entries_.insert(std::move(saved)).position->second;
  entry.serial = ++recorded_;
  entry.recorded_at = applied_;
  bytes_ += entry.bytes;
}

int64_t Ledger::bytes() const {
  const std::lock_guard lock(mutex_);
  return bytes_;
}

}  // namespace mxrec
