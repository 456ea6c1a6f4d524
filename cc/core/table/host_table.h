#pragma once

#include <map>

#include "cc/core/storage/row_store.h"
#include "cc/core/table/key_sampler.h"
#include "cc/core/table/table.h"
#include "cc/core/table/victim_queue.h"

namespace mxrec {

// A table whose rows lie in RAM, and perhaps in files behind it. It honours every option.
class HostTable final : public Table {
 public:
  explicit HostTable(TableOptions options);
  ~HostTable() override;
  std::unique_ptr<Table> Another(TableOptions options) const override;

  // In host_lookup.cc.
  uint64_t Lookup(const LookupRequest& request, const PoolOutputs<float>& outputs,
                  const Workers& workers) const override;
  void Prefetch(const int64_t* keys, int64_t count) const override;
  void Contains(const int64_t* keys, int64_t count, bool* out,
                const Workers& workers) const override;
  void Usage(const int64_t* keys, int64_t count, double* out,
             const Workers& workers) const override;

  // In host_search.cc and host_draws.cc.
  void TopK(const SearchRequest& request, const FoundKeys& found,
            const Workers& workers) const override;
  Drawn Draw(const DrawRequest& request,
             const FunctionRef<FoundKeys(int64_t count)>& allocate) const override;

  // In host_step.cc.
  bool IsFinite(const KeyGradient& gradient) const override;
  double SquaredNorm(const std::vector<KeyGradient>& gradients, const Workers& workers) override;

  // In host_edits.cc.
  void Assign(const int64_t* keys, int64_t count, const float* values, const Workers& workers,
              const std::string_view* strings = nullptr,
              const BeforeCommit& before_commit = {}) override;
  void Remove(const int64_t* keys, int64_t count) override;
  int64_t Evict() override;
  int64_t Shrink(int64_t keep, const Workers& workers) override;

  // In host_state.cc.
  void Sample(int64_t count, const AllocateExport& allocate, const Workers& workers) const override;

  // In snapshot.cc.
  void BeginSnapshot(const SnapshotRequest& request) override;
  Exported ReadSnapshot(int64_t checkpoint, int64_t max_bytes, const AllocateExport& allocate,
                        const Workers& workers) override;
  int64_t SnapshotBacklog() const override;
  void EndSnapshot(int64_t checkpoint, bool saved) override;

 private:
  class AbsentRows;
  class Evictor;
  class NewRows;
  class Overlay;
  template <class T>
  class Resolution;
  class Search;
  class Snapshot;
  class Step;

  std::unique_ptr<Transaction> BeginStep(const Update& update) override;
  std::unique_ptr<Transaction> BeginOverlay(Changes& changes) override;
  void CountRows(TableStats& stats) const override;
  void ExportRows(const ExportRange& range, const AllocateExport& allocate, const Workers& workers,
                  Exported& exported) const override;
  void MergeRows(const SavedPiece& piece, const Workers& workers) override;
  bool SwapRows(Table& staged) override;
  void LimitTimes() override;
  void SpoilSnapshot() override;

  // Lets a snapshot copy rows that are about to change. Never throws.
  void Preserve(RowList rows, const Workers& workers);
  // The write lock, for a change to the rows that `find_rows` gives. It is called only if there is
  // a snapshot, which then copies them or, if they are too many, is waited for.
  std::unique_lock<std::shared_mutex> LockToEdit(const FunctionRef<std::vector<Row>()>& find_rows,
                                                 const Workers& workers);
  std::vector<Row> RowsOf(const int64_t* keys, int64_t count) const;

  std::unique_ptr<RowStore> NewStore(bool timed) const;
  // An empty table takes up times that were saved, even if it has no threshold.
  void MakeRoomForTimes();
  [[noreturn]] void FailCrowded(int64_t needed) const;
  // Throws if a value of these rows is too large for the table's type.
  void CheckRange(const float* values, int64_t rows) const;
  // Writes a key's initial values, as they are stored.
  void Initialize(int64_t key, void* stored) const;
  EvictionRule eviction() const { return {options_.eviction_threshold, counters_.clock}; }
  void NoteKey(int64_t key) { changes_.NoteKey(key, store_->size() + pending_.size()); }
  // Tells the samplers of rows that have gained or lost a key or, with `only_counts`, been counted.
  void NoteWeights(RowList rows, bool only_counts);
  // For a change that may have moved any row, or changed any score.
  void DropCaches() {
    queue_.Clear();
    samplers_.clear();
  }
  // Throws if strings are wanted and the row has none.
  void GiveString(Row row, int64_t place, const FoundKeys& found) const;
  // Returns whether the key had a row.
  bool Forget(int64_t key);
  // Compacts the store if its free rows are this share of all, and this large. Never throws.
  // A stream of keys soon fills free rows again, so it takes many to be worth moving the others.
  void ReturnMemory(double least_share = 0.4, int64_t least_bytes = 1 << 20);
  // Calls found(i, row) for each key, from many threads.
  template <class Found>
  void FindEach(const int64_t* keys, int64_t count, const Workers& workers, Found found) const;
  void WriteRows(const std::vector<Row>& rows, const AllocateExport& allocate,
                 const Workers& workers) const;
  // Writes a row's values and state as entry `i`.
  void WriteContents(RowView<const float> row, const ExportArrays& out, int64_t i) const;
  void MergeRange(const SavedPiece& piece, int64_t begin, int64_t end, const Workers& workers);

  // Of the ids looked up in a table with a disk tier: those with a row, and those not in RAM.
  mutable std::atomic<int64_t> reads_{0}, misses_{0};
  // See TableStats.
  mutable std::atomic<int64_t> looked_up_{0}, missed_{0};

  // These need the write lock, or else the read lock and this mutex.
  mutable std::mutex draws_mutex_;
  mutable std::map<double, KeySampler> samplers_;  // by power
  mutable uint64_t draws_ = 0;

  // The lock guards all that follows.
  std::unique_ptr<RowStore> store_;
  PendingKeys pending_;
  VictimQueue queue_;
  std::vector<uint64_t> marks_;  // a bit a row, all clear outside an Evictor or AbsentRows
  bool in_safe_range_ = true;    // whether all steps and loaded state have been within SafeRange
  // It needs the write lock, or else the read lock and its mutex.
  std::unique_ptr<Snapshot> snapshot_;
  mutable std::mutex snapshot_mutex_;
};

}  // namespace mxrec
