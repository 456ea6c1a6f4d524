// Table: removal and eviction.
#include "cc/core/table.h"

namespace mxrec {

bool Table::Forget(int64_t key) {
  const bool had_row = store_->Erase(key);
  if (had_row || pending_.Erase(key)) {
    NoteKey(key);
    ++version_;
  }
  epoch_ += had_row;
  return had_row;
}

void Table::Remove(const int64_t* keys, int64_t count) {
  const auto lock = WriteLock();
  for (int64_t i = 0; i < count; ++i) Forget(keys[i]);
}

int64_t Table::Evict() {
  const auto lock = WriteLock();
  if (!options_.eviction_threshold) return 0;
  // Unsigned, as two timestamps can be further apart than an int64 holds.
  const auto stale = [now = counters_.clock.now,
                      limit = *options_.eviction_threshold](int64_t time) {
    return time <= now && static_cast<uint64_t>(now) - time >= static_cast<uint64_t>(limit);
  };
  const auto leaves = [&](int64_t row) { return store_->IsLive(row) && stale(store_->Time(row)); };
  constexpr int64_t kAhead = 32;
  int64_t evicted = 0;
  // From the last row down, so that the free rows are handed out in rising order.
  for (int64_t row = store_->end(); row-- > 0;) {
    if (row >= kAhead && leaves(row - kAhead)) store_->index().Prefetch(store_->Key(row - kAhead));
    if (leaves(row) && !padding_.IsFrozen(store_->Key(row))) evicted += Forget(store_->Key(row));
  }
  pending_.EraseIf([&](const PendingKeys::Entry& entry) {
    if (!stale(entry.time)) return false;
    NoteKey(entry.key);
    ++version_;
    return true;
  });
  counters_.evicted += evicted;
  return evicted;
}

}  // namespace mxrec
