#pragma once

#include "cc/core/cuda/device_store.h"
#include "cc/core/table/table.h"

namespace mxrec::gpu {

// A table whose index, rows and optimizer state lie in a GPU's memory. It gives a HostTable's
// results to rounding, and refuses the options that keep more for a key than its row.
//
// Arrays in host memory are copied over. Work on those that are on the device is queued on the
// device's stream, so a lookup returns before its outputs are written.
class DeviceTable final : public Table {
 public:
  DeviceTable(TableOptions options, std::shared_ptr<Device> device);
  std::unique_ptr<Table> Another(TableOptions options) const override;

  // In device_lookup.cc.
  uint64_t Lookup(const LookupRequest& request, const PoolOutputs<float>& outputs,
                  const Workers&) const override;
  void Contains(const int64_t* keys, int64_t count, bool* out, const Workers&) const override;
  void Usage(const int64_t*, int64_t, double*, const Workers&) const override {
    FailUnscored("usage");
  }

  // In device_step.cc.
  bool IsFinite(const KeyGradient& gradient) const override;
  KeyGradient OnHost(const KeyGradient& gradient, Owners& owners) const override;
  double SquaredNorm(const std::vector<KeyGradient>& gradients, const Workers&) override;

  // In device_edits.cc.
  void Assign(const int64_t* keys, int64_t count, const float* values, const Workers&,
              const std::string_view* = nullptr, const BeforeCommit& before_commit = {}) override;
  void Remove(const int64_t* keys, int64_t count) override;
  int64_t Evict() override { return 0; }
  int64_t Shrink(int64_t, const Workers&) override { FailUnscored("shrink"); }

  // In device_export.cc.
  void Sample(int64_t count, const AllocateExport& allocate, const Workers&) const override;

 private:
  class Edit;
  class NewRows;
  class Overlay;
  class Step;

  std::unique_ptr<Transaction> BeginStep(const Update& update) override;
  std::unique_ptr<Transaction> BeginOverlay(Changes& changes) override;
  void CountRows(TableStats& stats) const override;
  void ExportRows(const ExportRange& range, const AllocateExport& allocate, const Workers&,
                  Exported& exported) const override;
  void MergeRows(const SavedPiece& piece, const Workers&) override;
  bool SwapRows(Table& staged) override;
  void LimitTimes() override {}
  void RestartChanges(int64_t base) override;

  InitialRows initial() const {
    return {options_.initializer, counters_.seed, quantiles_, initial_state_};
  }
  uint64_t LookUpOnDevice(const LookupRequest& request, const PoolOutputs<float>& outputs) const;
  void CopyOut(const std::vector<Row>& rows, const AllocateExport& allocate) const;

  const std::shared_ptr<Device> device_;
  Scratch constants_{*device_};  // holds the arrays of the next five
  const float* const zeros_;
  const float* const quantiles_;
  const float* const initial_state_;
  const PaddingView device_padding_;
  Tally* const tallies_;
  mutable std::atomic<int64_t> ids_{0};  // that lookups have had

  std::unique_ptr<DeviceStore> store_;  // guarded by the lock
};

// Gives rows to the keys of one call that have none. Until Commit they lie past the last row, where
// nothing else sees them. It needs the table's write lock.
class DeviceTable::NewRows {
 public:
  explicit NewRows(DeviceTable& table) : table_(table) {}
  ~NewRows() {
    if (count_ > 0) table_.store_->Trim();
  }

  // Fills in the entries of `rows` that are kNoRow, once. Both arrays are on the device. The caller
  // is to remove `leaving` rows.
  void Create(const int64_t* keys, Row* rows, int64_t ids, int64_t leaving = 0);
  int64_t count() const { return count_; }
  void Commit();

 private:
  DeviceTable& table_;
  int64_t count_ = 0;
};

}  // namespace mxrec::gpu
