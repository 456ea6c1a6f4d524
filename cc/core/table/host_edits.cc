// HostTable: assignment, removal, eviction and its clock.
#include <malloc.h>

#include <algorithm>
#include <new>

#include "cc/core/base/error.h"
#include "cc/core/table/evictor.h"
#include "cc/core/table/host_table.h"
#include "cc/core/table/new_rows.h"
#include "cc/core/table/snapshot.h"

namespace mxrec {

std::vector<Row> HostTable::RowsOf(const int64_t* keys, int64_t count) const {
  std::vector<Row> rows(count);
  store_->index().FindMany(keys, count, rows.data());
  return rows;
}

void HostTable::Assign(const int64_t* keys, int64_t count, const float* values,
                       const Workers& workers, const std::string_view* strings,
                       const BeforeCommit& before_commit) {
  CheckRange(values, count);
  std::vector<Row> rows(count);
  for (int64_t i = 0; i < count; ++i) rows[i] = padding_.IsPaddingIdx(keys[i]) ? kLeftOut : kNoRow;
  const auto lock = LockToEdit([&] { return RowsOf(keys, count); }, workers);
  NewRows new_rows(*this);
  new_rows.Want(keys, count, rows.data(), workers);
  new_rows.Create(workers);
  new_rows.KeepStrings({rows.data(), count}, strings);
  Evictor evictor(*this);
  evictor.Spare({ListOf(rows)});
  evictor.ChooseExcess(workers);
  const PinnedRows pinned(*store_, {ListOf(rows), new_rows.created()}, false, workers);
  new_rows.Initialize(pinned.frames(1), /*with_values=*/false, workers);
  if (before_commit) before_commit();
  const Row* const frames = pinned.frames(0);
  for (int64_t i = 0; i < count; ++i) {
    if (frames[i] == kLeftOut) continue;
    bare_layout_.WriteValues(values + i * dim(), store_->memory().Floats(frames[i]));
  }
  evictor.Advance(/*step_ids=*/0);
  new_rows.Commit(counters_.clock.now);
  evictor.Use(ListOf(rows));
  evictor.Commit(new_rows.created());
  changes_.NoteRows(rows.data(), count, store_->end());
}

bool HostTable::Forget(int64_t key) {
  if (!samplers_.empty()) {
    const Row row = store_->index().Find(key);
    NoteWeights({&row, 1}, /*only_counts=*/false);
  }
  const bool had_row = store_->Erase(key);
  if (had_row || pending_.Erase(key)) {
    NoteKey(key);
    ++version_;
  }
  index_version_ += had_row;
  return had_row;
}

void HostTable::Remove(const int64_t* keys, int64_t count) {
  const auto lock = LockToEdit([&] { return RowsOf(keys, count); }, {});
  for (int64_t i = 0; i < count; ++i) Forget(keys[i]);
  ReturnMemory();
}

void HostTable::ReturnMemory(double least_share, int64_t least_bytes) try {
  const int64_t free = store_->end() - store_->size();
  if (free <= least_share * store_->end() || free * store_->memory().record_bytes() < least_bytes) {
    return;
  }
  store_->Compact([this](Row from, Row to) {
    changes_.MoveRow(from, to);
    if (snapshot_) snapshot_->MoveRow(from, to);
  });
  DropCaches();
  marks_ = std::vector<uint64_t>();
  ++index_version_;
  ++version_;  // an export in pieces goes by row numbers
  malloc_trim(0);
} catch (const std::bad_alloc&) {
  // The table works as well with its free rows.
}

int64_t HostTable::Shrink(int64_t keep, const Workers& workers) {
  if (!scored()) FailUnscored("shrink");
  if (keep < 0) FailInvalid("Table '", name(), "' cannot shrink to ", keep, " keys.");
  const auto lock = WriteLock();
  int64_t evicted;
  {
    Evictor evictor(*this);
    evictor.Choose(keep, workers);
    evicted = evictor.Commit({});
  }
  ReturnMemory(/*least_share=*/1.0 / 16, /*least_bytes=*/0);
  return evicted;
}

int64_t HostTable::Evict() {
  const auto stale_rows = [this] {
    const EvictionRule rule = eviction();
    std::vector<Row> rows;
    for (int64_t row = 0; rule.threshold && row < store_->end(); ++row) {
      if (store_->IsLive(row) && rule.IsStale(store_->Time(row))) rows.push_back(row);
    }
    return rows;
  };
  const auto lock = LockToEdit(stale_rows, {});
  const EvictionRule rule = eviction();
  if (!rule.threshold) return 0;
  const auto leaves = [&](int64_t row) {
    return store_->IsLive(row) && rule.IsStale(store_->Time(row));
  };
  constexpr int64_t kAhead = 32;
  int64_t evicted = 0;
  // From the last row down, so that the free rows are handed out in rising order.
  for (int64_t row = store_->end(); row-- > 0;) {
    if (row >= kAhead && leaves(row - kAhead)) store_->index().Prefetch(store_->Key(row - kAhead));
    if (leaves(row) && !padding_.IsPaddingKey(store_->Key(row)))
      evicted += Forget(store_->Key(row));
  }
  pending_.EraseIf([&](const PendingKeys::Entry& entry) {
    if (!rule.IsStale(entry.time)) return false;
    NoteKey(entry.key);
    ++version_;
    return true;
  });
  counters_.evicted += evicted;
  ReturnMemory();
  return evicted;
}

void HostTable::LimitTimes() {
  const int64_t now = counters_.clock.now;
  for (Row row = 0; store_->timed() && row < store_->end(); ++row) {
    if (!store_->IsLive(row) || store_->Time(row) <= now) continue;
    store_->Time(row) = now;
    changes_.NoteRows(&row, 1, store_->end());
  }
  pending_.SetTimes([&](const PendingKeys::Entry& entry) {
    if (entry.time > now) NoteKey(entry.key);
    return std::min(int64_t{entry.time}, now);
  });
}

}  // namespace mxrec
