// DeviceTable: writing and removing given keys, as assignments and restores do.
#include <algorithm>

#include "cc/core/base/distinct_keys.h"
#include "cc/core/cuda/device_table.h"

namespace mxrec::gpu {
namespace {

// Bounds the scratch space of a merge.
constexpr int64_t kMergedBytes = 16 << 20;

}  // namespace

// One change, whose arrays are in host memory. All that can fail is done before Commit. It needs
// the table's write lock.
class DeviceTable::Edit {
 public:
  struct Rows {
    const int64_t* keys = nullptr;
    int64_t count = 0;
    const float* values = nullptr;
    bool sets_state = false;
    const float* state = nullptr;  // null for the initial one
  };

  // No key may be both written and removed.
  Edit(DeviceTable& table, const Rows& written, const int64_t* removed, int64_t removed_count)
      : table_(table) {
    const std::vector<Row> found = store_.Find(removed, removed_count);
    std::vector<Row> leaving;
    for (int64_t i = 0; i < removed_count; ++i) {
      if (found[i] == kNoRow) continue;
      leaving.push_back(found[i]);
      gone_.push_back(removed[i]);
    }
    std::sort(leaving.begin(), leaving.end());
    leaving.erase(std::unique(leaving.begin(), leaving.end()), leaving.end());
    if (written.count > 0) PrepareWrite(written, leaving.size());
    removal_ = store_.Plan(scratch_, leaving, new_rows_.count());
  }

  bool removes() const { return removal_.count > 0; }

  void Commit() {
    new_rows_.Commit();
    device_.Launch(write_);
    if (!removes()) return;
    store_.Remove(removal_);
    for (const int64_t key : gone_) table_.changes_.NoteKey(key, store_.size());
    ++table_.index_version_;
  }

 private:
  void PrepareWrite(const Rows& given, int64_t leaving) {
    DistinctKeys distinct(given.count);
    std::vector<uint32_t> numbers(given.count);
    distinct.Add(given.keys, given.count, numbers.data());
    std::vector<int32_t> last(distinct.size()), sources;
    for (int64_t i = 0; i < given.count; ++i) last[numbers[i]] = i;
    std::vector<int64_t> keys;
    for (int64_t n = 0; n < distinct.size(); ++n) {
      if (table_.padding_.IsPaddingIdx(distinct[n])) continue;
      keys.push_back(distinct[n]);
      sources.push_back(last[n]);
    }

    const int64_t count = keys.size(), width = store_.rows().state_width();
    const int64_t* const uploaded = scratch_.Upload(keys);
    Row* const rows = scratch_.Allocate<Row>(count);
    write_.rows = rows;
    write_.sources = scratch_.Upload(sources);
    write_.values = scratch_.Upload(given.values, given.count * table_.dim());
    if (given.state != nullptr) {
      write_.state = scratch_.Upload(given.state, given.count * width);
      write_.state_stride = width;
    } else if (given.sets_state) {
      write_.state = table_.initial_state_;
    }
    device_.Launch(FindRows{store_.index(), uploaded, count, rows});
    new_rows_.Create(uploaded, rows, count, leaving);
    write_.store = store_.rows();
    write_.size = count;
  }

  DeviceTable& table_;
  Device& device_ = *table_.device_;
  DeviceStore& store_ = *table_.store_;
  Scratch scratch_{device_};
  NewRows new_rows_{table_};
  WriteRows write_{};
  DeviceStore::Removal removal_;
  std::vector<int64_t> gone_;
};

void DeviceTable::Assign(const int64_t* keys, int64_t count, const float* values, const Workers&,
                         const std::string_view*, const BeforeCommit& before_commit) {
  const auto lock = WriteLock();
  Edit edit(*this, {keys, count, values}, nullptr, 0);
  if (before_commit) before_commit();
  edit.Commit();
  ++version_;
}

void DeviceTable::Remove(const int64_t* keys, int64_t count) {
  const auto lock = WriteLock();
  Edit edit(*this, {}, keys, count);
  edit.Commit();
  version_ += edit.removes();
}

// What a saved table has for a key beside its row is left out, as the options that use it are.
void DeviceTable::MergeRows(const SavedPiece& piece, const Workers&) {
  const ImportArrays& saved = piece.rows;
  altered_ |= !piece.pending.empty() || saved.times != nullptr;
  std::vector<int64_t> gone = piece.removed;
  for (const PendingKeys::Entry& entry : piece.pending) gone.push_back(entry.key);
  const int64_t known = store_->size();
  Edit(*this, {}, gone.data(), gone.size()).Commit();
  if (!piece.delta && store_->size() != known) FailDamaged("a key has a row and a count.");

  const int64_t step = 1 + kMergedBytes / store_->rows().row_bytes();
  for (int64_t begin = 0; begin < piece.count; begin += step) {
    const int64_t count = std::min(step, piece.count - begin), before = store_->size();
    std::vector<float> wide(saved.narrow != nullptr ? count * dim() : 0);
    if (!wide.empty()) {
      ActiveKernels().widen(piece.narrow_type, saved.narrow + begin * dim(), wide.size(),
                            wide.data());
    }
    const Edit::Rows rows{
        saved.keys + begin, count, wide.empty() ? saved.values + begin * dim() : wide.data(), true,
        saved.state && !rows_only_ ? saved.state + begin * state_width() : nullptr};
    Edit(*this, rows, nullptr, 0).Commit();
    if (!piece.delta && store_->size() != before + count) FailDamaged("a key appears twice.");
  }
}

// The staged rows are read out before the table is locked, so that lookups wait as little as they
// can.
class DeviceTable::Overlay final : public Transaction {
 public:
  Overlay(DeviceTable& table, Changes& changes) : table_(table), changes_(changes) {
    const Table& staged = *changes.staged;
    ExportRange range;
    range.rows_only = staged.options().rows_only;
    const auto allocate = [&](int64_t count, bool timed) {
      if (timed) changes.checkpoint = 0;  // see MergeRows
      keys_.resize(count);
      values_.resize(count * staged.dim());
      state_.resize(range.rows_only ? 0 : count * staged.state_width());
      return ExportArrays{keys_.data(), values_.data(), state_.empty() ? nullptr : state_.data()};
    };
    std::vector<int64_t> gone = changes.removed;
    for (const PendingKeys::Entry& entry : staged.Export(range, allocate, {}).pending) {
      gone.push_back(entry.key);
      changes.checkpoint = 0;
    }
    const Buffer<bool> is_back = Uninitialized<bool>(gone.size());
    staged.Contains(gone.data(), gone.size(), is_back.get(), {});
    for (size_t i = 0; i < gone.size(); ++i) {
      if (!is_back[i]) gone_.push_back(gone[i]);
    }
  }

  void Prepare(const Workers&) override {
    lock_ = table_.WriteLock();
    table_.CheckOverlay(changes_);
    const Edit::Rows rows{keys_.data(), CheckedIdCount(keys_.size()), values_.data(), true,
                          state_.empty() ? nullptr : state_.data()};
    edit_.emplace(table_, rows, gone_.data(), gone_.size());
  }

  void Commit(const Workers&) override {
    table_.CommitOverlay(changes_, [this] {
      edit_->Commit();
      ++table_.version_;
    });
  }

 private:
  DeviceTable& table_;
  const Changes& changes_;
  std::vector<int64_t> keys_, gone_;
  std::vector<float> values_, state_;
  std::unique_lock<std::shared_mutex> lock_;
  std::optional<Edit> edit_;
};

std::unique_ptr<Table::Transaction> DeviceTable::BeginOverlay(Changes& changes) {
  return std::make_unique<Overlay>(*this, changes);
}

}  // namespace mxrec::gpu
