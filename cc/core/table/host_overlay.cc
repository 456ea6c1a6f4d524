// HostTable: laying deltas over a table that is in use.
#include <algorithm>

#include "cc/core/table/host_table.h"
#include "cc/core/table/new_rows.h"

namespace mxrec {

// All that needs no lock on the table is done first, so that lookups wait as little as they can.
class HostTable::Overlay final : public Transaction {
 public:
  Overlay(HostTable& table, HostTable& staged, Changes& changes)
      : table_(table), staged_(staged), changes_(changes) {
    const RowStore& source = *staged_.store_;
    for (Row row = 0; row < source.end(); ++row) {
      if (!source.IsLive(row)) continue;
      sources_.push_back(row);
      keys_.push_back(source.Key(row));
      if (staged_.options_.keeps_strings) strings_.push_back(source.strings()[row]);
    }
    for (int segment = 0; segment < PendingKeys::kSegments; ++segment) {
      staged_.pending_.AppendSegment(segment, pending_);
    }
    // A key that awaits admission has no row.
    std::vector<int64_t>& gone = changes.removed;
    for (const PendingKeys::Entry& entry : pending_) gone.push_back(entry.key);
    const auto is_back = [&](int64_t key) { return source.index().Find(key) != kNoRow; };
    gone.erase(std::remove_if(gone.begin(), gone.end(), is_back), gone.end());
    std::sort(gone.begin(), gone.end());
    gone.erase(std::unique(gone.begin(), gone.end()), gone.end());
    rows_.resize(keys_.size(), kNoRow);
  }

  void Prepare(const Workers& workers) override {
    lock_ = table_.WriteLock();
    table_.CheckOverlay(changes_);
    if (staged_.store_->timed()) table_.MakeRoomForTimes();
    RowStore& store = *table_.store_;
    const std::vector<Row> gone = table_.RowsOf(changes_.removed.data(), changes_.removed.size());
    const int64_t leaving = gone.size() - std::count(gone.begin(), gone.end(), kNoRow);

    new_rows_.emplace(table_);
    new_rows_->Want(keys_.data(), keys_.size(), rows_.data(), workers);
    new_rows_->Create(workers, leaving);
    if (store.size() - leaving > table_.options_.capacity) table_.FailFull(store.size() - leaving);
    new_rows_->KeepStrings(ListOf(rows_), strings_.empty() ? nullptr : strings_.data());
    table_.pending_.Reserve(pending_);
    pinned_.emplace(store, std::vector{ListOf(rows_)}, /*use=*/false, workers);
  }

  void Commit(const Workers& workers) override {
    table_.CommitOverlay(changes_, [&] { ChangeRows(workers); });
  }

 private:
  void ChangeRows(const Workers& workers) {
    new_rows_->Commit(0);
    workers.ForRanges(rows_.size(), RowsPerTask(table_.dim()),
                      [&](int64_t begin, int64_t end) { CopyRows(begin, end); });
    pinned_.reset();
    for (const int64_t key : changes_.removed) table_.Forget(key);
    for (const PendingKeys::Entry& entry : pending_) table_.pending_.Put(entry);
    table_.in_safe_range_ &= staged_.in_safe_range_;
    // Lookups would wait for a compaction, so the free rows stay for the keys of later deltas.
    table_.DropCaches();
  }

  void CopyRows(int64_t begin, int64_t end) const {
    constexpr int64_t kAhead = 16;
    const RowStore &source = *staged_.store_, &store = *table_.store_;
    const Row* const frames = pinned_->frames(0);
    for (int64_t i = begin; i < end; ++i) {
      if (i + kAhead < end) store.memory().Prefetch(frames[i + kAhead]);
      store.memory().Write(source.memory().InFrame(sources_[i]), frames[i]);
      if (store.scored()) store.Score(rows_[i]) = source.Score(sources_[i]);
      if (!store.timed()) continue;
      store.Time(rows_[i]) =
          source.timed() ? source.Time(sources_[i]) : staged_.counters_.clock.now;
    }
  }

  HostTable &table_, &staged_;
  const Changes& changes_;
  // For each staged row: its key, its string, and its number there and in the table.
  std::vector<int64_t> keys_;
  std::vector<std::string_view> strings_;
  std::vector<Row> sources_, rows_;
  std::vector<PendingKeys::Entry> pending_;
  std::unique_lock<std::shared_mutex> lock_;
  std::optional<NewRows> new_rows_;
  std::optional<PinnedRows> pinned_;
};

std::unique_ptr<Table::Transaction> HostTable::BeginOverlay(Changes& changes) {
  HostTable* const staged = dynamic_cast<HostTable*>(changes.staged);
  if (staged == nullptr || staged == this || staged->store_->cache() != nullptr)
    FailMisfit(*changes.staged);
  return std::make_unique<Overlay>(*this, *staged, changes);
}

}  // namespace mxrec
