#include "cc/core/training/ledger.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <limits>

#include "cc/core/base/error.h"
#include "cc/core/kernels/kernels.h"
#include "cc/core/training/gradient_norm.h"

namespace mxrec {
namespace {

// Small, so that WithNorm can give a ticket the norm of a small gradient too.
constexpr float kUnit = 0x1p-20f;
// Odd, so that a slot uses every code before any twice; large, so that successive codes lie apart.
constexpr uint16_t kGenerationStride = 40503;
// A quarter of the gap between two codes, and some thirty float roundings.
constexpr double kCodeTolerance = 0x1p-18;
// The second float of a ticket's norm, over the first. It is too small to add to the norm.
constexpr float kNormRatio = 0x1p-12f;
// An unknown norm over its ticket's first float. Clipping it to a million leaves kLeastWeight.
constexpr float kUnknownNorm = 0x1p70f, kLeastWeight = 0x1p-30f;

// A dynamic loss scale can climb to 2^127, whose inverse is flushed to zero as a float. A factor
// near that is applied to a copy of the gradient instead, in double.
void Scale(BagGradient<float>& gradient, double factor, int dim, Owners& owners) {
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

}  // namespace

Ledger::Ledger(Table& table, int64_t max_bytes) : table_(table), max_bytes_(max_bytes) {
  // Tables start at different codes, so that one refuses the tickets of another.
  static std::atomic<uint64_t> ledgers{0};
  generations_.fill(Mix64(std::hash<std::string>()(table.name()) + ledgers++));
}

float Ledger::Code(int slot) const { return 1 + entries_.at(slot).generation * 0x1p-16f; }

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

void Ledger::Park(const KeyGradient& gradient, std::shared_ptr<const void> owner, int64_t bytes,
                  float* ticket) {
  std::fill_n(ticket, kTicketSize, 0);
  if (!table_.IsFinite(gradient)) {
    ticket[0] = NAN;
    return;
  }
  const std::lock_guard lock(mutex_);
  while (entries_.size() == kSlots || (!entries_.empty() && bytes_ + bytes > max_bytes_)) {
    DropOldest();
  }
  while (entries_.count(cursor_) > 0) cursor_ = (cursor_ + 1) % kSlots;
  const int slot = std::exchange(cursor_, (cursor_ + 1) % kSlots);
  entries_[slot] = {gradient, std::move(owner), bytes, ++parked_, applied_};
  bytes_ += bytes;
  entries_[slot].generation = generations_[slot] += kGenerationStride;

  float* const floats = ticket + 4 * slot;
  floats[0] = kUnit;
  floats[1] = kUnit * Code(slot);
}

void Ledger::AddStrings(const float* ticket, const std::vector<std::string_view>& strings,
                        std::shared_ptr<const void> owner, int64_t bytes) {
  const std::lock_guard lock(mutex_);
  // A gradient that was not parked, or has been dropped since, has no entry.
  for (auto& [slot, entry] : entries_) {
    if (ticket[4 * slot + 1] != kUnit * Code(slot)) continue;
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
       kSlots, " unapplied gradients, for ", kMaxAge, " steps, within ", max_bytes_,
       " bytes; mxrec.init(max_pending_bytes=...) raises the last.");
}

std::vector<StepOutcome> Ledger::RedeemAll(const std::vector<Claim>& claims,
                                           const StepContext& context, const Workers& workers) {
  // Locks are taken in the order of their addresses.
  std::map<Ledger*, std::unique_lock<std::mutex>> locks;
  for (const Claim& claim : claims) locks[claim.ledger];
  if (locks.size() < claims.size()) FailInvalid("A step names one table twice.");
  for (auto& [ledger, lock] : locks) lock = std::unique_lock(ledger->mutex_);

  std::vector<Redeemed> matches;
  for (const Claim& claim : claims) matches.push_back(claim.ledger->Match(claim.tickets, context));
  const std::vector<StepOutcome> outcomes = Apply(claims, matches, workers);
  for (size_t i = 0; i < claims.size(); ++i) claims[i].ledger->Settle(matches[i]);
  return outcomes;
}

std::vector<StepOutcome> Ledger::Apply(const std::vector<Claim>& claims,
                                       const std::vector<Redeemed>& taken, const Workers& workers,
                                       const BeforeCommit& before_commit) {
  std::vector<Table::Update> updates;
  std::vector<StepOutcome> outcomes(claims.size());
  for (size_t i = 0; i < claims.size(); ++i) {
    const Claim& claim = claims[i];
    outcomes[i] = taken[i].outcome;
    if (outcomes[i] != StepOutcome::kApplied) continue;
    if (!std::isfinite(claim.scale)) {
      outcomes[i] = StepOutcome::kNotFinite;
      continue;
    }
    updates.push_back({&claim.ledger->table_, &taken[i].gradients, claim.learning_rate,
                       claim.decays, &outcomes[i], claim.scale, claim.clip_value});
  }
  Table::ApplyAll(std::move(updates), workers, before_commit);
  for (size_t i = 0; i < claims.size(); ++i) claims[i].ledger->skipped_ += IsSkipped(outcomes[i]);
  return outcomes;
}

std::vector<double> Ledger::SquaredNorms(const std::vector<Claim>& claims,
                                         const StepContext& context, const Workers& workers) {
  std::vector<Redeemed> matches;
  for (const Claim& claim : claims) {
    const std::lock_guard lock(claim.ledger->mutex_);
    matches.push_back(claim.ledger->Match(claim.tickets, context));
  }
  return SquaredNorms(claims, matches, workers);
}

std::vector<double> Ledger::SquaredNorms(const std::vector<Claim>& claims,
                                         const std::vector<Redeemed>& taken,
                                         const Workers& workers) {
  std::vector<double> squares(claims.size());
  const auto ids = [&](int64_t i) { return claims[i].measured ? CountIds(taken[i].gradients) : 0; };
  workers.Share(claims.size(), ids, [&](int64_t i, const Workers& own) {
    if (!claims[i].measured || taken[i].outcome != StepOutcome::kApplied) return;
    squares[i] = claims[i].ledger->table_.SquaredNorm(taken[i].gradients, own);
  });
  return squares;
}

Ledger::Redeemed Ledger::Take(const float* tickets, const StepContext& context) {
  const std::lock_guard lock(mutex_);
  Redeemed redeemed = Match(tickets, context);
  Settle(redeemed);
  return redeemed;
}

std::optional<std::vector<Ledger::Named>> Ledger::Find(const float* ticket) const {
  std::vector<Named> named;
  for (int slot = 0; slot < kSlots; ++slot) {
    const float* const f = ticket + 4 * slot;
    uint64_t bits[2];
    std::memcpy(bits, f, sizeof bits);
    if ((bits[0] | bits[1]) == 0 || (f[0] == 0 && f[1] == 0 && f[2] == 0 && f[3] == 0)) continue;
    // An accumulation that release 0.2 saved has a negative `w` in the last two floats, negated.
    const double weight = f[0] != 0 ? f[0] : -f[2], coded = f[0] != 0 ? f[1] : -f[3];
    const auto found = entries_.find(slot);
    if (found == entries_.end() || !(std::abs(coded / weight - Code(slot)) < kCodeTolerance)) {
      return std::nullopt;
    }
    named.push_back({slot, &found->second, weight / kUnit});
  }
  // Slots wrap around, so it is the order of parking that makes sums reproducible.
  std::sort(named.begin(), named.end(),
            [](const Named& a, const Named& b) { return a.entry->serial < b.entry->serial; });
  return named;
}

void Ledger::WithNorm(const float* ticket, float* copy, const Workers& workers) const {
  std::copy_n(ticket, kTicketSize, copy);
  if (!ActiveKernels().all_finite(ticket, kTicketSize)) return;
  const std::lock_guard lock(mutex_);
  const std::optional<std::vector<Named>> named = Find(ticket);
  if (!named || named->empty()) return;
  std::vector<KeyGradient> gradients;
  Owners owners;
  double own_squares = 0;
  for (const auto& [slot, entry, weight] : *named) {
    Scale(gradients.emplace_back(entry->gradient).gradient, weight, table_.dim(), owners);
    float* const f = copy + 4 * slot;
    own_squares += double{f[0]} * f[0] + double{f[1]} * f[1];
    f[2] = f[3] = 0;
  }
  const double rest = SquaredNormByKey(table_, gradients, workers) - own_squares;
  // A norm that overflows would make a finite gradient look as if it were not.
  const double most = std::numeric_limits<float>::max();
  float* const f = copy + 4 * named->front().slot;
  f[2] = rest > 0 ? std::min(std::sqrt(rest), most) : 0;
  f[3] = f[2] * kNormRatio;
}

void Ledger::WithUnknownNorm(const float* ticket, float* copy) const {
  std::copy_n(ticket, kTicketSize, copy);
  if (!ActiveKernels().all_finite(ticket, kTicketSize)) return;
  const std::lock_guard lock(mutex_);
  CheckUnclipped(ticket);
  for (const auto& [slot, entry] : entries_) {
    float* const f = copy + 4 * slot;
    if (f[0] == 0 || !std::isfinite(f[0] * kUnknownNorm)) continue;
    f[2] = f[0] * kUnknownNorm;
    f[3] = f[2] * kNormRatio;
  }
}

void Ledger::Discard(const float* ticket) {
  const std::lock_guard lock(mutex_);
  for (const Named& named : Find(ticket).value_or(std::vector<Named>())) Drop(named.slot);
}

void Ledger::CheckUnclipped(const float* ticket) const {
  for (const auto& [slot, entry] : entries_) {
    const float* const f = ticket + 4 * slot;
    // Below this, the second float of a norm may have been flushed to zero.
    if (f[0] == 0 || std::abs(f[2]) < 0x1p-100f) continue;
    if (std::abs(f[2] / f[0] / kUnknownNorm - 1) < kCodeTolerance &&
        std::abs(f[0]) < kUnit * kLeastWeight) {
      Fail(Error::Code::kFailedPrecondition, "The gradient of table '", table_.name(),
           "' was clipped by an optimizer that lies inside another, where its norm is not known. ",
           "Set clipnorm or global_clipnorm on the optimizer instead.");
    }
    if (std::abs(f[3] / f[2] / kNormRatio - 1) < kCodeTolerance) continue;
    Fail(Error::Code::kFailedPrecondition, "The gradient of table '", table_.name(),
         "' was clipped or changed value by value, which cannot reach its rows. Set clipvalue on "
         "the optimizer instead, or clip by a norm.");
  }
}

Ledger::Redeemed Ledger::Match(const float* tickets, const StepContext& context) {
  if (!ActiveKernels().all_finite(tickets, kTicketSize)) return {StepOutcome::kNotFinite};
  CheckUnclipped(tickets);
  const std::optional<std::vector<Named>> named = Find(tickets);
  if (!named) FailUnknownTicket();

  if (named->empty()) {
    // The tickets are zeros while an optimizer accumulates. What was parked since its last call is
    // this step's.
    for (auto& [slot, entry] : entries_) {
      if (context.accumulation_steps == 1 || entry.loss_scale != 0) continue;
      entry.loss_scale = context.loss_scale;
      entry.dynamic_scaler = context.dynamic_scaler;
    }
    return {StepOutcome::kNothingToApply};
  }

  Redeemed redeemed{StepOutcome::kApplied};
  for (const auto& [slot, entry, weight] : *named) {
    double loss_scale = context.loss_scale;
    if (context.dynamic_scaler != 0 && entry->loss_scale != 0) {
      if (entry->dynamic_scaler && entry->dynamic_scaler != context.dynamic_scaler) {
        Fail(Error::Code::kFailedPrecondition, "Table '", table_.name(),
             "' is trained by two accumulating optimizers, and cannot tell which loss scale a "
             "gradient had. Apply each optimizer's gradients before computing the other's.");
      }
      loss_scale = entry->loss_scale;
    }
    redeemed.slots.push_back(slot);
    redeemed.owners.insert(redeemed.owners.end(), {entry->owner, entry->strings_owner});
    Scale(redeemed.gradients.emplace_back(entry->gradient).gradient,
          weight / (loss_scale * context.accumulation_steps), table_.dim(), redeemed.owners);
  }
  return redeemed;
}

void Ledger::Settle(const Redeemed& redeemed) {
  if (redeemed.outcome != StepOutcome::kApplied) return;
  ++applied_;
  for (const int slot : redeemed.slots) Drop(slot);
  for (auto next = entries_.begin(); next != entries_.end();) {
    const auto& [slot, entry] = *next++;
    if (applied_ - entry.parked_at >= kMaxAge) Drop(slot);
  }
}

int64_t Ledger::bytes() const {
  const std::lock_guard lock(mutex_);
  return bytes_;
}

}  // namespace mxrec
