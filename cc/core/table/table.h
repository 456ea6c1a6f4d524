// A collision-free embedding table for any int64 key, with its optimizer built in. Its methods take
// whole batches, so that the rows may lie anywhere. HostTable implements it.
//
//   HostTable table(options);
//   const uint64_t index_version = table.Lookup({keys, reduction, ...}, {out, rows}, workers);
//   const BagGradient<float> gradient{reduction, rows, nullptr, upstream};
//   const std::vector<KeyGradient> gradients = {{gradient, keys, index_version}};
//   Table::ApplyAll({{&table, &gradients, learning_rate}}, workers);
//
// Every method is thread-safe, and all but Merge are atomic: they lock once, and if they throw the
// table is unchanged. No method keeps a pointer that it was given.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <set>
#include <shared_mutex>
#include <string>
#include <vector>

#include "cc/core/base/error.h"
#include "cc/core/pooling/pool.h"
#include "cc/core/storage/row_layout.h"
#include "cc/core/table/change_log.h"
#include "cc/core/table/padding.h"
#include "cc/core/table/snapshot_gate.h"
#include "cc/core/table/table_types.h"

namespace mxrec {

class Table {
 public:
  virtual ~Table() = default;
  // An empty table whose rows will lie where this one's do.
  virtual std::unique_ptr<Table> Another(TableOptions options) const = 0;

  const TableOptions& options() const { return options_; }
  const std::string& name() const { return options_.name; }
  int dim() const { return options_.dim; }
  const Padding& padding() const { return padding_; }
  // In a table that follows, it can change whenever the table's lock is not held.
  int state_width() const { return layout_.state_width(); }
  TableStats stats() const;

  // Lookups.

  // Changes no key's state. Returns the index version at which outputs.rows holds.
  virtual uint64_t Lookup(const LookupRequest& request, const PoolOutputs<float>& outputs,
                          const Workers& workers) const = 0;
  // Starts the reads from disk that a lookup and a step of these keys will need. It changes
  // nothing.
  virtual void Prefetch(const int64_t* keys, int64_t count) const = 0;
  // Writes whether each key has a row.
  virtual void Contains(const int64_t* keys, int64_t count, bool* out,
                        const Workers& workers) const = 0;
  // Writes each key's score as UsageClock shows it, or 0 if it has no row.
  virtual void Usage(const int64_t* keys, int64_t count, double* out,
                     const Workers& workers) const = 0;
  // Writes each query's best k keys, from the highest score down, and at equal scores from the
  // lowest key up. No padding is among them, and no row whose score is NaN.
  virtual void TopK(const SearchRequest& request, const FoundKeys& found,
                    const Workers& workers) const = 0;
  // Draws keys with replacement, or none if the table has only padding.
  virtual Drawn Draw(const DrawRequest& request,
                     const FunctionRef<FoundKeys(int64_t count)>& allocate) const = 0;
  // Throws unless the most distinct keys that a lookup sends to one rank are within `send_count`.
  void CheckSendCount(int64_t needed, int64_t send_count) const;

  // Steps.

  // As in pool_gradient.h.
  virtual bool IsFinite(const KeyGradient& gradient) const = 0;

  struct Update {
    Table* table;
    const std::vector<KeyGradient>* gradients;
    float learning_rate;
    bool decays = true;              // whether the table's weight decay applies
    StepOutcome* outcome = nullptr;  // unless null, set to kOverflowed if that happens
    float scale = 1;                 // see GradientTransform
    float clip_value = 0;            // unless 0, it takes the place of the table's own
  };
  // One optimizer step: creates the rows of the keys that it admits, sums each row's gradients,
  // and updates it once. A row keeps its values and state if any of them would cease to be finite.
  // The tables must be distinct, and all step or none does.
  static void ApplyAll(std::vector<Update> updates, const Workers& workers,
                       const BeforeCommit& before_commit = {});
  // The squared norm of the gradient that such a step would clip: summed by row, of admitted keys
  // only, and with the regularizer's. It changes nothing, and throws where the step would.
  virtual double SquaredNorm(const std::vector<KeyGradient>& gradients, const Workers& workers) = 0;

  // The rule and its state, in following.cc. To drop or replace the state, a table copies its rows
  // under its lock, so it holds them twice for a moment, and no delta can follow.

  // Comes before each step of a table that follows. The table takes the leader's rule, settings and
  // step count. It keeps its state if that is the leader's, and otherwise starts afresh. It throws
  // if it has dropped this leader's state for another's, or if the leader has gone back in time.
  void Follow(const Leader& leader, const Workers& workers);
  // The state and the step count start afresh. A table that follows is left with values alone.
  void ResetOptimizer(const Workers& workers);
  // The rule under which the table can hold state that was saved under this name, if there is one.
  std::optional<Optimizer> RuleFor(const std::string& saved) const;
  // As Import, but a table that has stepped keeps its rule, its step count and its keys' state.
  void ImportRows(SavedPiece whole, const Workers& workers);

  // Edits.

  // Sets values, and keeps the optimizer state of keys that have a row. A repeated key takes its
  // last values; padding_idx is passed over. `strings` is as in KeyGradient.
  virtual void Assign(const int64_t* keys, int64_t count, const float* values,
                      const Workers& workers, const std::string_view* strings = nullptr,
                      const BeforeCommit& before_commit = {}) = 0;
  // Forgets rows and pending counts.
  virtual void Remove(const int64_t* keys, int64_t count) = 0;
  // Removes what has not been trained for eviction_threshold. Returns the number of rows.
  virtual int64_t Evict() = 0;
  // Removes all but the `keep` keys with the highest scores, and no padding key. Returns how many.
  virtual int64_t Shrink(int64_t keep, const Workers& workers) = 0;
  // Keys last trained after `now` then count from it. A clock that counts steps goes on doing so.
  void SetClock(int64_t now);

  // Saving and restoring.

  // Writes the range's rows to arrays from `allocate`, and returns the rest.
  Exported Export(const ExportRange& range, const AllocateExport& allocate,
                  const Workers& workers) const;
  // The same for at most `count` rows, spread evenly over the table.
  virtual void Sample(int64_t count, const AllocateExport& allocate,
                      const Workers& workers) const = 0;
  // Takes the table's one snapshot. It outlasts steps, and Assign, Remove and Evict if they fit.
  virtual void BeginSnapshot(const SnapshotRequest& request) = 0;
  // The next piece of that snapshot, as Export gives it. Its rows are in no particular order.
  virtual Exported ReadSnapshot(int64_t checkpoint, int64_t max_bytes,
                                const AllocateExport& allocate, const Workers& workers) = 0;
  // The bytes that the snapshot has copied, and that are yet to be read.
  virtual int64_t SnapshotBacklog() const = 0;
  // Drops the snapshot. If it was `saved`, it is the base of the next delta.
  virtual void EndSnapshot(int64_t checkpoint, bool saved) = 0;
  // Lays a piece of a saved table over this one, which is left in no useful state if it throws.
  // A table that evicts when full keeps the best rows that fit.
  void Merge(const SavedPiece& piece, const Workers& workers);
  // Exchanges contents with a table into which a checkpoint has been merged, and leaves both at one
  // version. Their options may differ in `rows_only`, and in admission and eviction if no other
  // thread is using this table.
  void Adopt(Table& staged, int64_t checkpoint);
  // Replaces the whole state.
  void Import(const SavedPiece& whole, const Workers& workers);

  // What has changed since a table was at `version`.
  struct Changes {
    Table* table;
    // Has had the deltas merged into it. It is a HostTable, all in RAM, and is left at the table's
    // new version.
    Table* staged;
    std::vector<int64_t> removed;  // by any of the deltas, though a later one may bring it back
    uint64_t version;
    int64_t checkpoint;  // as in Adopt
  };
  // Changes the tables in place, in a time that depends on the changes alone. The tables must be
  // distinct, and all change or none does.
  static void OverlayAll(std::vector<Changes> changes, const Workers& workers);

 protected:
  explicit Table(TableOptions options);

  // One table's part in a change to several. Prepare does all that can fail, and is undone unless
  // Commit follows. From Prepare on, if not before, it holds the table's write lock.
  class Transaction {
   public:
    virtual ~Transaction() = default;
    virtual void Prepare(const Workers& workers) = 0;
    virtual void Commit(const Workers& workers) = 0;
  };

  std::shared_lock<std::shared_mutex> ReadLock() const;
  // The write lock, for any change. A snapshot is first waited for, or else spoilt.
  std::unique_lock<std::shared_mutex> WriteLock();
  // The write lock, for a caller that leaves a snapshot whole.
  std::unique_lock<std::shared_mutex> LockBesideSnapshot() const;

  // Waits, with no lock, until a snapshot can outlast this step or has ended.
  void AwaitSnapshot(const std::vector<KeyGradient>& step) const;

  // That of the rows that are stored.
  const RowLayout& stored() const { return rows_only_ ? bare_layout_ : layout_; }
  bool evicts() const { return options_.when_full != WhenFull::kError; }
  bool scored() const { return options_.scoring() != WhenFull::kError; }
  void RequireState(const char* to) const;
  [[noreturn]] void FailChanged() const;
  [[noreturn]] void FailUnscored(const char* call) const;
  [[noreturn]] void FailFull(int64_t needed) const;
  [[noreturn]] void FailMisfit(const Table& staged) const;
  template <class... Parts>
  [[noreturn]] void FailDamaged(const Parts&... parts) const {
    Fail(Error::Code::kDataLoss, "The saved table '", name(), "' is damaged: ", parts...);
  }

  // The rest of these need the write lock.

  // Throws unless the table can step at this rate.
  void CheckStep(float learning_rate) const;
  // The rule, prepared for the next step.
  Optimizer NextRule(float learning_rate) const;
  // Throws unless the table is still the one that these changes were read for.
  void CheckOverlay(const Changes& changes) const;
  // Has `change_rows` lay the rows over the table, and takes all else from the staged one.
  void CommitOverlay(const Changes& changes, const FunctionRef<void()>& change_rows);

  TableOptions options_;         // changed only by Adopt and Follow
  const RowLayout bare_layout_;  // of values alone, which lie the same under every rule
  const Padding padding_;
  SnapshotGate gate_;

  // The lock guards all that follows, and the rows.
  RowLayout layout_;
  bool rows_only_;
  ChangeLog changes_;
  TableCounters counters_;
  int64_t left_out_ = 0;        // see TableStats
  bool altered_ = false;        // whether Merge has stored anything else than it was given
  uint64_t index_version_ = 1;  // changes when a row number may have lost its key
  uint64_t version_ = 1;        // changes with anything that is saved

 private:
  // What the methods above leave to the place of the rows.

  virtual std::unique_ptr<Transaction> BeginStep(const Update& update) = 0;
  virtual std::unique_ptr<Transaction> BeginOverlay(Changes& changes) = 0;
  // These two are called under the read lock, and those after them under the write lock.
  virtual void CountRows(TableStats& stats) const = 0;
  virtual void ExportRows(const ExportRange& range, const AllocateExport& allocate,
                          const Workers& workers, Exported& exported) const = 0;
  virtual void MergeRows(const SavedPiece& piece, const Workers& workers) = 0;
  // Returns false, having done nothing, unless the other's rows lie in the same place.
  virtual bool SwapRows(Table& staged) = 0;
  // No key's time is to be after the clock's.
  virtual void LimitTimes() = 0;
  virtual void SpoilSnapshot() = 0;

  // These need the write lock, and Exchange that of `staged` too if another thread can reach it.
  struct Piece;
  void ForEachPiece(const FunctionRef<void(Piece&)>& use, const Workers& workers) const;
  std::unique_ptr<Table> EmptyWith(const Optimizer& rule) const;
  // With `keeps_state`, only the rows whose state is still the initial one get the new rule's.
  void Rebuild(const Optimizer& rule, bool keeps_state, const Workers& workers);
  void ChangeLeader(const Leader& leader, const Workers& workers);
  void Exchange(Table& staged, int64_t checkpoint);
  // Notes that the state now comes from a file or another table, and not from any leader.
  void NoteLoad() {
    leaders_.loaded = true;
    leaders_.inserted_at_load = counters_.inserted;
  }

  void CheckRoomFor(const SavedPiece& whole) const;
  // Whether their rows are of one kind.
  bool IsLike(const Table& other) const;

  struct Leaders {
    std::optional<int64_t> current;
    std::set<int64_t> displaced;   // those whose state is gone
    bool loaded = true;            // whether no leader has come since the last load or reset
    int64_t inserted_at_load = 0;  // TableCounters::inserted when the state was last loaded
  } leaders_;

  // A writer holds `turnstile_` while it waits, so that a stream of readers cannot starve it.
  mutable std::mutex turnstile_;
  mutable std::shared_mutex mutex_;
};

}  // namespace mxrec
