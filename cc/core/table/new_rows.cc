#include "cc/core/table/new_rows.h"

#include <algorithm>

#include "cc/core/base/distinct_keys.h"

namespace mxrec {
namespace {

constexpr size_t kAhead = 16;

// The most keys that await admission: this many for each row that a table may hold or, if it grows,
// for each that it has. A small table gets more, as its counts are cheap.
constexpr int64_t kPendingPerRow = 4;
constexpr int64_t kLeastPending = 1 << 12, kLeastPendingIfGrowing = 1 << 24;

}  // namespace

HostTable::NewRows::~NewRows() {
  if (committed_) return;
  for (const Row row : given_strings_) store_.strings().Erase(row);
  // In reverse, so that the same rows are handed out in the same order next time.
  for (auto row = created_.rbegin(); row != created_.rend(); ++row) store_.Erase(store_.Key(*row));
}

void HostTable::NewRows::Want(const KeyGradient& source, Row* rows) {
  for (int64_t i = 0, ids = source.ids(); i < ids; ++i) {
    if (rows[i] != kNoRow) continue;
    keys_.push_back(source.keys[i]);
    wanted_.push_back({rows + i, source.Time(i), source.Occurrences(i)});
  }
}

void HostTable::NewRows::Want(const int64_t* keys, int64_t count, Row* rows) {
  Want({{{Bags::OfWidth(count, 1)}}, keys}, rows);
}

void HostTable::NewRows::Admit(int64_t now) {
  const uint64_t threshold = table_.options_.access_threshold;
  if (threshold == 0 || keys_.empty()) return;
  DistinctKeys distinct(keys_.size());
  std::vector<uint32_t> numbers(keys_.size());
  distinct.Add(keys_.data(), keys_.size(), numbers.data());

  std::vector<PendingKeys::Entry> totals(distinct.size());
  for (int64_t n = 0; n < distinct.size(); ++n) {
    if (n + int64_t{kAhead} < distinct.size()) {
      table_.pending_.Prefetch(distinct[n + kAhead]);
      store_.index().Prefetch(distinct[n + kAhead]);
    }
    const PendingKeys::Entry* const known = table_.pending_.Find(distinct[n]);
    totals[n] = known ? *known : PendingKeys::Entry{distinct[n], kNoTimestamp, 0};
    // A time in steps means nothing once the clock follows timestamps.
    totals[n].time = std::min<int64_t>(totals[n].time, now);
    if (store_.index().Find(distinct[n]) != kNoRow) totals[n].count = threshold;
  }
  for (size_t i = 0; i < keys_.size(); ++i) {
    PendingKeys::Entry& total = totals[numbers[i]];
    const uint64_t more = uint64_t{wanted_[i].occurrences} * table_.options_.count_weight;
    total.count = std::min(threshold, total.count + std::max<uint64_t>(more, 1));
    total.time = std::max<int64_t>(total.time, std::min(wanted_[i].time, now));
  }

  std::copy_if(totals.begin(), totals.end(), std::back_inserter(still_pending_),
               [&](const PendingKeys::Entry& total) { return total.count < threshold; });
  table_.pending_.Reserve(still_pending_);
  size_t kept = 0;
  for (size_t i = 0; i < keys_.size(); ++i) {
    keys_[kept] = keys_[i];
    wanted_[kept] = wanted_[i];
    kept += totals[numbers[i]].count == threshold;
  }
  keys_.resize(kept);
  wanted_.resize(kept);
}

void HostTable::NewRows::CheckRoom(int64_t leaving) const {
  const int64_t capacity = table_.options_.capacity;
  const int64_t room = std::min(table_.evicts() ? capacity : capacity - store_.size() + leaving,
                                kMaxRows - store_.size());
  if (static_cast<int64_t>(keys_.size()) <= room) return;
  std::vector<int64_t> absent;
  std::copy_if(keys_.begin(), keys_.end(), std::back_inserter(absent),
               [&](int64_t key) { return store_.index().Find(key) == kNoRow; });
  const int64_t needed = CountDistinct(absent);
  if (table_.evicts() && needed > capacity) table_.FailCrowded(needed);
  if (needed > room) table_.FailFull(store_.size() - leaving + needed);
}

void HostTable::NewRows::Create(int64_t leaving) {
  CheckRoom(leaving);
  created_.reserve(keys_.size());
  for (size_t i = 0; i < keys_.size(); ++i) {
    if (i + kAhead < keys_.size()) store_.index().Prefetch(keys_[i + kAhead]);
    Row row = store_.index().Find(keys_[i]);
    if (row == kNoRow) created_.push_back(row = store_.Insert(keys_[i]));
    *wanted_[i].row = row;
  }
  for (size_t i = 0; store_.scored() && i < created_.size(); ++i) {
    store_.Score(created_[i]) = kUnscored;
  }
}

void HostTable::NewRows::KeepStrings(RowList list, const std::string_view* strings) {
  if (strings == nullptr || !table_.options_.keeps_strings) return;
  for (int64_t i = 0; i < list.count; ++i) {
    const Row row = list.rows[i];
    if (row >= kLeftOut || strings[i].data() == nullptr || store_.strings().Has(row)) continue;
    given_strings_.push_back(row);
    store_.strings().Put(row, strings[i]);
  }
}

void HostTable::NewRows::Initialize(const Row* frames, bool with_values,
                                    const Workers& workers) const {
  // The first write to a page clears it, so a task covers a few huge pages of its own.
  const int64_t grain = 16 * RowsPerTask(table_.dim());
  workers.ForRanges(created_.size(), grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const RowView<float> row = store_.memory().InFrame(frames[i]);
      table_.stored().WriteState(table_.layout_.initial_state(), row);
      if (with_values) table_.Initialize(store_.Key(created_[i]), row.floats);
    }
  });
}

void HostTable::NewRows::Commit(int64_t time) {
  PendingKeys& pending = table_.pending_;
  for (size_t i = 0; store_.scored() && i < created_.size(); ++i) store_.Score(created_[i]) = 0;
  for (size_t i = 0; i < created_.size() && (store_.timed() || pending.size() > 0); ++i) {
    const int64_t key = store_.Key(created_[i]);
    const PendingKeys::Entry* const entry = pending.Find(key);
    if (store_.timed()) {
      store_.Time(created_[i]) = entry ? std::max<int64_t>(entry->time, time) : time;
    }
    if (entry == nullptr) continue;
    if (store_.scored()) {
      const uint32_t occurrences = entry->count / table_.options_.count_weight;
      store_.Score(created_[i]) = table_.counters_.usage.Used(0, occurrences, 0);
    }
    pending.Erase(key);
  }
  for (size_t i = 0; i < still_pending_.size(); ++i) {
    if (i + kAhead < still_pending_.size()) pending.Prefetch(still_pending_[i + kAhead].key);
    pending.Put(still_pending_[i]);
    table_.NoteKey(still_pending_[i].key);
  }
  if (!still_pending_.empty()) BoundPending();
  table_.counters_.inserted += created_.size();
  ++table_.version_;
  committed_ = true;
}

void HostTable::NewRows::BoundPending() {
  const int64_t capacity = table_.options_.capacity;
  const int64_t most = capacity == kMaxRows
                           ? std::max(kLeastPendingIfGrowing, kPendingPerRow * store_.size())
                           : std::max(kLeastPending, kPendingPerRow * capacity);
  table_.pending_.DropOldest(most, [this](int64_t key) { table_.NoteKey(key); });
}

}  // namespace mxrec
