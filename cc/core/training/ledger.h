// A ledger keeps one table's pending gradients between the backward pass and the optimizer's step.
// Keras sees only their tickets, which ticket.h describes.
//
//   ledger.Record(gradient, owner, bytes, ticket);  // in the backward pass
//   ...                                             // Keras adds and scales tickets
//   StepTables({{&ledger, ticket, rate}}, context, workers);
//
// step.h applies pending gradients, gradient_norm.h measures them, and ledger_state.h saves them.
#pragma once

#include <array>
#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "cc/core/table/table.h"
#include "cc/core/training/ticket.h"

namespace mxrec {

// The settings of the model's optimizer in the step that applies some tickets.
struct StepContext {
  float loss_scale = 1;
  int accumulation_steps = 1;
  // Identifies the optimizer if it accumulates under a loss scale that may change between its
  // steps, and is 0 otherwise. Each gradient is then divided by the scale of its own step.
  int64_t dynamic_scaler = 0;
};

// The pending gradients that a sum of tickets stands for.
struct MatchedGradients {
  StepOutcome outcome;                      // kApplied if there are gradients to apply
  std::vector<KeyGradient> gradients = {};  // scaled, and in the order in which they were recorded
  Owners owners = {};                       // these keep the gradients' arrays alive
  std::vector<int> slots = {};
};

class Ledger {
 public:
  // A gradient is dropped once the table has taken this many steps without it.
  static constexpr int kMaxAge = 64;

  // The oldest gradients are dropped to stay within `max_bytes`, but the newest is always kept.
  Ledger(Table& table, int64_t max_bytes);

  // The methods from here to Lock are thread-safe.

  // Keeps a gradient and writes its ticket. `owner` keeps its arrays alive and unchanged, and
  // `bytes` is their size. A gradient that is not finite is not kept, and its ticket is NaN.
  void Record(const KeyGradient& gradient, std::shared_ptr<const void> owner, int64_t bytes,
              float* ticket);

  // Attaches a string to each id of the gradient for which Record wrote this ticket. `owner` keeps
  // the strings alive, and `bytes` is their size.
  void AddStrings(const float* ticket, const std::vector<std::string_view>& strings,
                  std::shared_ptr<const void> owner, int64_t bytes);

  // Drops the gradients that a ticket stands for, if all of them are still pending.
  void Discard(const float* ticket);

  // Removes the gradients that a sum of tickets stands for, and returns them.
  MatchedGradients Take(const float* tickets, const StepContext& context);

  Table& table() const { return table_; }
  int64_t bytes() const;
  int64_t max_bytes() const { return max_bytes_; }
  // Counts the steps that were skipped whole, and those in which some rows overflowed.
  int64_t skipped_steps() const { return skipped_; }
  void CountOutcome(StepOutcome outcome) { skipped_ += IsSkipped(outcome); }

  // The caller must hold this lock for every method that follows.
  [[nodiscard]] std::unique_lock<std::mutex> Lock() const { return std::unique_lock(mutex_); }

  // One pending gradient.
  struct Entry {
    KeyGradient gradient;
    std::shared_ptr<const void> owner;
    int64_t bytes = 0;
    int64_t serial = 0;       // a later entry has a larger one
    int64_t recorded_at = 0;  // how many steps had been applied
    // An accumulating step sets these two. An import sets only the first.
    float loss_scale = 0;
    std::optional<int64_t> dynamic_scaler = {};
    uint16_t generation = 0;
    std::shared_ptr<const void> strings_owner = {};
  };
  using Entries = std::map<int, Entry>;  // by slot
  const Entries& entries() const { return entries_; }

  struct WeightedEntry {
    int slot;
    const Entry* entry;
    double weight;
  };
  // Returns the entries that a finite ticket stands for, oldest first. Returns nothing if any of
  // them is not pending.
  std::optional<std::vector<WeightedEntry>> Find(const float* ticket) const;
  // Throws if the ticket was clipped in a way that cannot be applied to its gradients.
  void CheckUnclipped(const float* ticket) const;

  // Returns the gradients that a sum of tickets stands for, and leaves them pending. While an
  // optimizer accumulates, the tickets are zeros, and this notes the loss scale of new entries.
  MatchedGradients Match(const float* tickets, const StepContext& context);
  // Drops the gradients that Match returned for a step, and those that have now grown too old.
  void FinishStep(const MatchedGradients& matched);

  // Adds a saved entry as the newest, in place of any that has its slot. It does not allocate.
  void Restore(Entries::node_type saved);

 private:
  void Drop(int slot);
  void DropOldest();
  [[noreturn]] void FailUnknownTicket() const;

  Table& table_;
  const int64_t max_bytes_;
  std::atomic<int64_t> skipped_{0};
  mutable std::mutex mutex_;  // guards all that follows
  Entries entries_;
  std::array<uint16_t, kTicketSlots> generations_;
  int cursor_ = 0;
  int64_t bytes_ = 0;
  int64_t recorded_ = 0;
  int64_t applied_ = 0;
};

// Scales a copy of a pending gradient. If that takes a new array, its owner is added to `owners`.
void ScaleGradient(BagGradient<float>& gradient, double factor, int dim, Owners& owners);

}  // namespace mxrec
