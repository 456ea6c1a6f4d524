// Holds a table's gradients between the backward pass and the optimizer's step.
//
// A table's gradient has no fixed shape, so it cannot travel through Keras. It is parked here, and
// a *ticket* travels instead: a fixed-size vector that is zero except in the four floats of one
// slot. Tickets can be added and scaled like the gradients that they stand for.
//
// A slot's first two floats are (w, w * code). `w` carries the scaling. `code` changes each time
// that the slot is reused, so a stale or foreign ticket is an error and never another lookup's
// gradient. The other two are zero until WithNorm writes them.
//
// Every method is thread-safe.
#pragma once

#include <array>
#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "cc/core/table/table.h"

namespace mxrec {

// What the model's optimizer is doing in the step that redeems tickets.
struct StepContext {
  float loss_scale = 1;
  int accumulation_steps = 1;
  // Names the optimizer if it accumulates under a loss scale that may change between its steps;
  // else 0. Each gradient is then divided by the scale of its own step.
  int64_t dynamic_scaler = 0;
};

// The gradients that an accumulating optimizer has yet to apply, with one term for each id.
struct HeldGradients {
  std::vector<int64_t> entries;    // [count, 3]: slot, generation, number of terms
  std::vector<float> loss_scales;  // [count]
  std::vector<int64_t> keys;       // [terms]
  std::vector<float> shares;       // [terms]
  std::vector<float> upstream;     // [terms, dim]
  std::vector<int64_t> times;      // [terms]
  std::vector<int64_t> latest;     // [count]
  KeyStrings strings = {};         // of those keys, and perhaps of others
};

class Ledger {
 public:
  static constexpr int kSlots = 1024;
  static constexpr int kTicketSize = 4 * kSlots;
  // A gradient is dropped once the table has taken this many steps without it.
  static constexpr int kMaxAge = 64;

  // The oldest gradients are dropped to stay within `max_bytes`; the newest always stays.
  Ledger(Table& table, int64_t max_bytes);

  // Writes the gradient's ticket. `owner` keeps its arrays, `bytes` in all, alive and unchanged.
  // A gradient that is not finite is not parked, and its ticket is NaN.
  void Park(const KeyGradient& gradient, std::shared_ptr<const void> owner, int64_t bytes,
            float* ticket);

  // Gives the gradient that Park wrote this ticket for a string for each of its ids. `owner` keeps
  // them alive, `bytes` in all.
  void AddStrings(const float* ticket, const std::vector<std::string_view>& strings,
                  std::shared_ptr<const void> owner, int64_t bytes);

  // Copies a sum of tickets, and gives the copy the L2 norm of the gradient that it names. Code
  // that clips gradients by a norm then scales it by the right factor. The norm lies in two floats
  // of a fixed ratio, so a step notices if the values have been clipped. A ticket that names
  // nothing that is held is copied as it is.
  void WithNorm(const float* ticket, float* copy, const Workers& workers) const;
  // For where the norm cannot be known. The copy gets one that passes any limit, so a step refuses
  // it after any clipping, and still takes it after a plain rescaling.
  void WithUnknownNorm(const float* ticket, float* copy) const;

  // Forgets the gradients that a ticket names, if it holds them.
  void Discard(const float* ticket);

  // A sum of one ledger's tickets, and how to step its table.
  struct Claim {
    Ledger* ledger;
    const float* tickets;
    float learning_rate;
    bool decays = true;     // these two as in Table::Update
    float scale = 1;        // the step is skipped if it is not finite
    bool measured = false;  // whether SquaredNorms is to give its norm
    float clip_value = 0;   // as in Table::Update
  };
  // Applies the gradients that each claim names, as one step, and forgets them. The ledgers must be
  // distinct, and their tables all step or none does.
  static std::vector<StepOutcome> RedeemAll(const std::vector<Claim>& claims,
                                            const StepContext& context, const Workers& workers);
  // Table::SquaredNorm of each claim that is `measured`; 0 for the others, and for a step that
  // would be skipped. The gradients stay. In an accumulation, it counts as a step with the same
  // claims.
  static std::vector<double> SquaredNorms(const std::vector<Claim>& claims,
                                          const StepContext& context, const Workers& workers);

  struct Redeemed {
    StepOutcome outcome;
    std::vector<KeyGradient> gradients = {};  // scaled, and in the order parked
    Owners owners = {};
    std::vector<int> slots = {};
  };
  // Forgets the gradients that the tickets name, and hands them to the caller.
  Redeemed Take(const float* tickets, const StepContext& context);
  // RedeemAll and SquaredNorms, for the gradients of each claim once they have been taken.
  static std::vector<StepOutcome> Apply(const std::vector<Claim>& claims,
                                        const std::vector<Redeemed>& taken, const Workers& workers,
                                        const BeforeCommit& before_commit = {});
  static std::vector<double> SquaredNorms(const std::vector<Claim>& claims,
                                          const std::vector<Redeemed>& taken,
                                          const Workers& workers);

  Table& table() const { return table_; }
  int64_t bytes() const;
  int64_t max_bytes() const { return max_bytes_; }
  // Those skipped whole, and those that overflowed.
  int64_t skipped_steps() const { return skipped_; }

  HeldGradients ExportHeld() const;
  // Runs `import_rows` and, if neither it nor the check of `held` throws, parks `held` again
  // under its old tickets.
  void Import(HeldGradients held, const std::function<void()>& import_rows);

 private:
  struct Entry {
    KeyGradient gradient;
    std::shared_ptr<const void> owner;
    int64_t bytes = 0;
    int64_t serial = 0;
    int64_t parked_at = 0;                       // in applied steps
    float loss_scale = 0;                        // set once an accumulating step has passed, else 0
    std::optional<int64_t> dynamic_scaler = {};  // set with it, except by an import
    uint16_t generation = 0;
    std::shared_ptr<const void> strings_owner = {};
  };

  struct Named {
    int slot;
    const Entry* entry;
    double weight;
  };
  // What a finite ticket names, in the order parked. Gives nothing if any of that is not held.
  std::optional<std::vector<Named>> Find(const float* ticket) const;
  void CheckUnclipped(const float* ticket) const;
  Redeemed Match(const float* tickets, const StepContext& context);
  void Settle(const Redeemed& redeemed);
  void Drop(int slot);
  void DropOldest();
  float Code(int slot) const;
  [[noreturn]] void FailUnknownTicket() const;

  Table& table_;
  const int64_t max_bytes_;
  std::atomic<int64_t> skipped_{0};
  mutable std::mutex mutex_;      // guards all that follows
  std::map<int, Entry> entries_;  // by slot
  std::array<uint16_t, kSlots> generations_;
  int cursor_ = 0;
  int64_t bytes_ = 0;
  int64_t parked_ = 0;
  int64_t applied_ = 0;
};

}  // namespace mxrec
