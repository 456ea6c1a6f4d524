// Table: laying deltas over a table that is in use.
#include <algorithm>
#include <deque>

#include "cc/core/table/new_rows.h"
#include "cc/core/table/table.h"

namespace mxrec {

// All that needs no lock on the table is done first, so that lookups wait as little as they can.
// Prepare does all that can fail, and is undone unless Commit follows.
class Table::Overlay {
 public:
  explicit Overlay(Changes& changes)
      : table_(*changes.table), staged_(*changes.staged), changes_(changes) {
    const RowStore& source = *staged_.store_;
    if (&staged_ == &table_ || source.cache() != nullptr) FailMisfit();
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
    rows_.resize(keys_.size());
  }

  void Prepare(const Workers& workers) {
    lock_ = table_.WriteLock();
    if (table_.version_ != changes_.version) {
      Fail(Error::Code::kFailedPrecondition, "Table '", table_.name(), "' changed while deltas ",
           "were being read for it. Nothing was restored, so restore it again.");
    }
    if (!table_.IsLike(staged_) || table_.rows_only_ != staged_.rows_only_) FailMisfit();
    if (staged_.store_->timed()) table_.MakeRoomForTimes();
    RowStore& store = *table_.store_;
    workers.ForRanges(keys_.size(), RowsPerTask(0), [&](int64_t begin, int64_t end) {
      store.index().FindMany(&keys_[begin], end - begin, &rows_[begin]);
    });
    std::vector<Row> gone(changes_.removed.size());
    store.index().FindMany(changes_.removed.data(), gone.size(), gone.data());
    const int64_t leaving = gone.size() - std::count(gone.begin(), gone.end(), kNoRow);

    new_rows_.emplace(table_);
    new_rows_->Want(keys_.data(), keys_.size(), rows_.data());
    new_rows_->Create(leaving);
    if (store.size() - leaving > table_.options_.capacity) table_.FailFull(store.size() - leaving);
    new_rows_->KeepStrings(ListOf(rows_), strings_.empty() ? nullptr : strings_.data());
    table_.pending_.Reserve(pending_);
    pinned_.emplace(store, std::vector{ListOf(rows_)}, /*use=*/false, workers);
  }

  void Commit(const Workers& workers) {
    const bool follows = table_.changes_.base() != 0 && !staged_.altered_;
    table_.changes_.Restart(0);
    new_rows_->Commit(0);
    workers.ForRanges(rows_.size(), RowsPerTask(table_.dim()),
                      [&](int64_t begin, int64_t end) { CopyRows(begin, end); });
    pinned_.reset();
    for (const int64_t key : changes_.removed) table_.Forget(key);
    for (const PendingKeys::Entry& entry : pending_) table_.pending_.Put(entry);
    table_.counters_ = staged_.counters_;
    table_.moderate_ &= staged_.moderate_;
    table_.queue_.Clear();
    table_.ReturnMemory();
    table_.changes_.Restart(follows ? changes_.checkpoint : 0);
    staged_.version_ = table_.version_;
  }

 private:
  [[noreturn]] void FailMisfit() const {
    FailInvalid("Table '", table_.name(), "' cannot take the rows of table '", staged_.name(),
                "'.");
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

  Table &table_, &staged_;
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

void Table::OverlayAll(std::vector<Changes> changes, const Workers& workers) {
  SortForLocking(changes);
  std::deque<Overlay> overlays(changes.begin(), changes.end());
  for (Overlay& overlay : overlays) overlay.Prepare(workers);
  for (Overlay& overlay : overlays) overlay.Commit(workers);
}

}  // namespace mxrec
