#include "cc/core/table/new_rows.h"

#include <algorithm>

#include "cc/core/base/distinct_keys.h"
#include "cc/core/table/rowless.h"

namespace mxrec {
namespace {

constexpr int64_t kAhead = 16;

// The most keys that await admission: this many for each row that a table may hold or, if it grows,
// for each that it has. A small table gets more, as its counts are cheap.
constexpr int64_t kPendingPerRow = 4;
constexpr int64_t kLeastPending = 1 << 12, kLeastPendingIfGrowing = 1 << 24;

}  // namespace

HostTable::NewRows::~NewRows() {
  if (committed_) return;
  for (const Row row : given_strings_) store_.strings().Erase(row);
  // In reverse, so that the same rows are handed out in the same order next time.
  for (int64_t i = created_count_; i-- > 0;) store_.Erase(store_.Key(created_[i]));
}

void HostTable::NewRows::Want(const KeyGradient& source, Row* rows, const Workers& workers) {
  const int64_t ids = source.ids(), grain = workers.Grain(ids, RowsPerTask(0));
  std::vector<int64_t> absent((ids + grain - 1) / grain);
  workers.ForRanges(ids, grain, [&](int64_t begin, int64_t end) {
    int64_t keys[RowsPerTask(0)], size = 0;
    Row found[RowsPerTask(0)];
    ForEachRowless(rows, begin, end, [&](int64_t i) { keys[size++] = source.keys[i]; });
    if (size == 0) return;
    store_.index().FindMany(keys, size, found);
    if ((absent[begin / grain] = std::count(found, found + size, kNoRow)) == size) return;
    const Row* next = found;
    ForEachRowless(rows, begin, end, [&](int64_t i) { rows[i] = *next++; });
  });
  sources_.push_back(source);
  for (int64_t begin = 0; begin < ids; begin += grain) {
    if (absent[begin / grain] == 0) continue;
    stretches_.push_back({sources_.size() - 1, rows, begin, std::min(ids, begin + grain), wanted_});
    wanted_ = CheckedIdCount(wanted_ + absent[begin / grain]);
  }
}

void HostTable::NewRows::Want(const int64_t* keys, int64_t count, Row* rows,
                              const Workers& workers) {
  Want({{{Bags::OfWidth(count, 1)}}, keys}, rows, workers);
}

void HostTable::NewRows::Collect(const Workers& workers) {
  if (keys_) return;
  entries_ = Uninitialized<Row*>(wanted_);
  keys_ = Uninitialized<int64_t>(wanted_);
  workers.For(stretches_.size(), [&](int64_t s) {
    const Stretch stretch = stretches_[s];
    const int64_t* const keys = sources_[stretch.source].keys;
    int64_t next = stretch.first_wanted;
    ForEachRowless(stretch.rows, stretch.begin, stretch.end, [&](int64_t i) {
      keys_[next] = keys[i];
      entries_[next++] = stretch.rows + i;
    });
  });
}

void HostTable::NewRows::Admit(int64_t now, const Workers& workers) {
  const uint64_t threshold = table_.options_.access_threshold;
  if (threshold == 0 || wanted_ == 0) return;
  Collect(workers);
  const Buffer<uint32_t> numbers = Uninitialized<uint32_t>(wanted_);
  const Buffer<int64_t> distinct = Uninitialized<int64_t>(wanted_);
  const int64_t count = NumberKeys(keys_.get(), wanted_, numbers.get(), distinct.get(), workers);

  std::vector<PendingKeys::Entry> totals(count);
  workers.ForRanges(count, RowsPerTask(0), [&](int64_t begin, int64_t end) {
    for (int64_t n = begin; n < end; ++n) {
      if (n + kAhead < end) table_.pending_.Prefetch(distinct[n + kAhead]);
      const PendingKeys::Entry* const known = table_.pending_.Find(distinct[n]);
      totals[n] = known ? *known : PendingKeys::Entry{distinct[n], kNoTimestamp, 0};
      // A time in steps means nothing once the clock follows timestamps.
      totals[n].time = std::min<int64_t>(totals[n].time, now);
    }
  });
  int64_t next = 0;
  for (const Stretch& stretch : stretches_) {
    const KeyGradient& source = sources_[stretch.source];
    ForEachRowless(stretch.rows, stretch.begin, stretch.end, [&](int64_t i) {
      PendingKeys::Entry& total = totals[numbers[next++]];
      const uint64_t more = uint64_t{source.Occurrences(i)} * table_.options_.count_weight;
      total.count = std::min(threshold, total.count + std::max<uint64_t>(more, 1));
      total.time = std::max<int64_t>(total.time, source.TimeAt(i, now));
    });
  }

  std::copy_if(totals.begin(), totals.end(), std::back_inserter(still_pending_),
               [&](const PendingKeys::Entry& total) { return total.count < threshold; });
  table_.pending_.Reserve(still_pending_);
  int64_t kept = 0;
  for (int64_t i = 0; i < wanted_; ++i) {
    keys_[kept] = keys_[i];
    entries_[kept] = entries_[i];
    kept += totals[numbers[i]].count == threshold;
  }
  wanted_ = kept;
}

void HostTable::NewRows::CheckRoom(int64_t needed, int64_t leaving) const {
  const int64_t capacity = table_.options_.capacity;
  const int64_t room = std::min(table_.evicts() ? capacity : capacity - store_.size() + leaving,
                                kMaxRows - store_.size());
  if (table_.evicts() && needed > capacity) table_.FailCrowded(needed);
  if (needed > room) table_.FailFull(store_.size() - leaving + needed);
}

void HostTable::NewRows::Create(const Workers& workers, int64_t leaving) {
  if (wanted_ == 0) return;
  Collect(workers);
  const Buffer<uint32_t> numbers = Uninitialized<uint32_t>(wanted_);
  const Buffer<int64_t> distinct = Uninitialized<int64_t>(wanted_);
  const int64_t count = NumberKeys(keys_.get(), wanted_, numbers.get(), distinct.get(), workers);
  CheckRoom(count, leaving);
  created_ = Uninitialized<Row>(count);
  store_.Insert(distinct.get(), count, created_.get(), workers);
  created_count_ = count;
  workers.ForRanges(wanted_, 2 * RowsPerTask(0), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) *entries_[i] = created_[numbers[i]];
  });
  for (int64_t i = 0; store_.scored() && i < count; ++i) store_.Score(created_[i]) = kUnscored;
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
  // The first write to a page clears it, so a task covers at least a huge page of its own.
  const int64_t grain =
      workers.Grain(created_count_, 4 * kHugePage / store_.memory().record_bytes());
  workers.ForRanges(created_count_, grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const RowView<float> row = store_.memory().InFrame(frames[i]);
      table_.stored().WriteState(table_.layout_.initial_state(), row);
      if (with_values) table_.Initialize(store_.Key(created_[i]), row.floats);
    }
  });
}

void HostTable::NewRows::Commit(int64_t time) {
  PendingKeys& pending = table_.pending_;
  for (int64_t i = 0; store_.scored() && i < created_count_; ++i) store_.Score(created_[i]) = 0;
  for (int64_t i = 0; i < created_count_ && (store_.timed() || pending.size() > 0); ++i) {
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
  table_.NoteWeights(created(), /*only_counts=*/false);
  table_.counters_.inserted += created_count_;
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
