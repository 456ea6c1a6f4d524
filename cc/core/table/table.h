// A collision-free embedding table for any int64 key, with its optimizer built in.
//
//   Table table(options);
//   const uint64_t index_version = table.Lookup({keys, reduction, ...}, {out, rows}, workers);
//   const BagGradient<float> gradient{reduction, rows, nullptr, upstream};
//   const std::vector<KeyGradient> gradients = {{gradient, keys, index_version}};
//   Table::ApplyAll({{&table, &gradients, learning_rate}}, workers);
//
// Every method is thread-safe, and all but Merge are atomic: they lock once, and if they throw the
// table is unchanged. No method keeps a pointer that it was given.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <string>
#include <vector>

#include "cc/core/base/error.h"
#include "cc/core/pooling/pool.h"
#include "cc/core/storage/row_layout.h"
#include "cc/core/storage/row_store.h"
#include "cc/core/table/change_log.h"
#include "cc/core/table/padding.h"
#include "cc/core/table/table_types.h"
#include "cc/core/table/victim_queue.h"

namespace mxrec {

class Table {
 public:
  explicit Table(TableOptions options);

  const TableOptions& options() const { return options_; }
  const std::string& name() const { return options_.name; }
  int dim() const { return options_.dim; }
  const Padding& padding() const { return padding_; }
  const char* optimizer_name() const { return NameOf(options_.optimizer); }
  int state_width() const { return layout_.state_width(); }
  TableStats stats() const;

  // In table_lookup.cc.

  // Changes no key's state. Returns the index version at which outputs.rows holds.
  uint64_t Lookup(const LookupRequest& request, const PoolOutputs<float>& outputs,
                  const Workers& workers) const;
  // Writes whether each key has a row.
  void Contains(const int64_t* keys, int64_t count, bool* out, const Workers& workers) const;
  // Writes each key's score as UsageClock shows it, or 0 if it has no row.
  void Usage(const int64_t* keys, int64_t count, double* out, const Workers& workers) const;
  // Throws unless the most distinct keys that a lookup sends to one rank are within `send_count`.
  void CheckSendCount(int64_t needed, int64_t send_count) const;

  // In table_step.cc.

  struct Update {
    Table* table;
    const std::vector<KeyGradient>* gradients;
    float learning_rate;
    bool decays = true;              // whether the table's weight decay applies
    StepOutcome* outcome = nullptr;  // unless null, set to kOverflowed if that happens
    float scale = 1;                 // see GradientTransform
  };
  // One optimizer step: creates the rows of the keys that it admits, sums each row's gradients,
  // and updates it once. A row keeps its values and state if any of them would cease to be finite.
  // The tables must be distinct, and all step or none does.
  static void ApplyAll(std::vector<Update> updates, const Workers& workers,
                       const BeforeCommit& before_commit = {});
  // The squared norm of the gradient that such a step would clip: summed by row, of admitted keys
  // only, and with the regularizer's. It changes nothing, and throws where the step would.
  double SquaredNorm(const std::vector<KeyGradient>& gradients, const Workers& workers);

  // In table_edits.cc.

  // Sets values, and keeps the optimizer state of keys that have a row. A repeated key takes its
  // last values; padding_idx is passed over. `strings` is as in KeyGradient.
  void Assign(const int64_t* keys, int64_t count, const float* values, const Workers& workers,
              const std::string_view* strings = nullptr, const BeforeCommit& before_commit = {});
  // Forgets rows and pending counts.
  void Remove(const int64_t* keys, int64_t count);
  // Removes what has not been trained for eviction_threshold. Returns the number of rows.
  int64_t Evict();
  // Removes all but the `keep` keys with the highest scores, and no padding key. Returns how many.
  int64_t Shrink(int64_t keep, const Workers& workers);
  // Keys last trained after `now` then count from it. A clock that counts steps goes on doing so.
  void SetClock(int64_t now);

  // In table_state.cc.

  // Writes the range's rows, in row order, to arrays from `allocate`, and returns the rest.
  Exported Export(const ExportRange& range, const AllocateExport& allocate,
                  const Workers& workers) const;
  // The same for at most `count` rows, spread evenly over the table.
  void Sample(int64_t count, const AllocateExport& allocate, const Workers& workers) const;
  // Makes this checkpoint the base of the next delta, if the table is still at `version`.
  void MarkSaved(int64_t checkpoint, uint64_t version);
  // Lays a piece of a saved table over this one, which is left in no useful state if it throws.
  // A table that evicts when full keeps the best rows that fit.
  void Merge(const SavedPiece& piece, const Workers& workers);
  // Exchanges contents with a table into which a checkpoint has been merged, and leaves both at one
  // version. Their options may differ in `rows_only`, and in admission and eviction if no other
  // thread is using this table.
  void Adopt(Table& staged, int64_t checkpoint);
  // Replaces the whole state.
  void Import(const SavedPiece& whole, const Workers& workers);

  // In table_overlay.cc.

  // What has changed since a table was at `version`.
  struct Changes {
    Table* table;
    // Has had the deltas merged into it. It is all in RAM, and is left at the table's new version.
    Table* staged;
    std::vector<int64_t> removed;  // by any of the deltas, though a later one may bring it back
    uint64_t version;
    int64_t checkpoint;  // as in Adopt
  };
  // Changes the tables in place, in a time that depends on the changes alone. The tables must be
  // distinct, and all change or none does.
  static void OverlayAll(std::vector<Changes> changes, const Workers& workers);

 private:
  class Evictor;
  class NewRows;
  class Overlay;
  template <class T>
  class Resolution;
  class Step;

  std::shared_lock<std::shared_mutex> ReadLock() const;
  std::unique_lock<std::shared_mutex> WriteLock() const;

  // Puts things that each name a `table` in the order in which their locks are taken.
  template <class Work>
  static void SortForLocking(std::vector<Work>& all) {
    std::sort(all.begin(), all.end(),
              [](const Work& a, const Work& b) { return std::less()(a.table, b.table); });
    for (size_t i = 1; i < all.size(); ++i) {
      if (all[i].table == all[i - 1].table) FailInvalid("A call names one table twice.");
    }
  }

  // That of the rows in the store. Their values lie as in layout_.
  const RowLayout& stored() const { return rows_only_ ? bare_layout_ : layout_; }
  std::unique_ptr<RowStore> NewStore(bool timed) const;
  // An empty table takes up times that were saved, even if it has no threshold.
  void MakeRoomForTimes();
  void RequireState(const char* to) const;
  // Whether their rows are of one kind.
  bool IsLike(const Table& other) const;
  bool evicts() const { return options_.when_full != WhenFull::kError; }
  void RequireScores(const char* call) const;
  [[noreturn]] void FailFull(int64_t needed) const;
  [[noreturn]] void FailCrowded(int64_t needed) const;
  // Throws if a value of these rows is too large for the table's type.
  void CheckRange(const float* values, int64_t rows) const;
  // Writes a key's initial values, as they are stored.
  void Initialize(int64_t key, void* stored) const;
  EvictionRule eviction() const { return {options_.eviction_threshold, counters_.clock}; }
  void NoteKey(int64_t key) { changes_.NoteKey(key, store_->size() + pending_.size()); }
  // Returns whether the key had a row.
  bool Forget(int64_t key);
  // Compacts the store if its free rows are this share of all, and this large. Never throws.
  // A stream of keys soon fills free rows again, so it takes many to be worth moving the others.
  void ReturnMemory(double least_share = 0.4, int64_t least_bytes = 1 << 20);
  void WriteRows(const std::vector<Row>& rows, const AllocateExport& allocate,
                 const Workers& workers) const;
  void MergeRows(const SavedPiece& piece, int64_t begin, int64_t end, const Workers& workers);

  TableOptions options_;  // changed only by Adopt
  const RowLayout layout_, bare_layout_;
  const Padding padding_;
  // Of the ids looked up in a table with a disk tier: those with a row, and those not in RAM.
  mutable std::atomic<int64_t> reads_{0}, misses_{0};
  // The ids that lookups have read, padding aside, and those of them that had no row.
  mutable std::atomic<int64_t> looked_up_{0}, missed_{0};

  // A writer holds `turnstile_` while it waits, so that a stream of readers cannot starve it.
  mutable std::mutex turnstile_;
  mutable std::shared_mutex mutex_;  // guards all that follows
  bool rows_only_;
  std::unique_ptr<RowStore> store_;
  PendingKeys pending_;
  VictimQueue queue_;
  std::vector<uint64_t> marks_;  // a bit a row, which only an Evictor sets
  mutable ChangeLog changes_;    // an export tidies it
  TableCounters counters_;
  int64_t left_out_ = 0;        // see TableStats
  bool altered_ = false;        // whether Merge has stored other values or scores than it was given
  bool moderate_ = true;        // whether all steps and loaded state have been: see optimizers.h
  uint64_t index_version_ = 1;  // changes when a row number may have lost its key
  uint64_t version_ = 1;        // changes with anything that is saved
};

}  // namespace mxrec
