#include "cc/core/table/change_log.h"

#include <algorithm>
#include <new>

namespace mxrec {
namespace {

// The list of keys may grow to this, or to the size of the table if that is more.
constexpr int64_t kLeastKeyLimit = 1 << 20;

}  // namespace

void ChangeLog::BeginSave(int64_t checkpoint) {
  std::unique_ptr<ChangeLog> earlier;
  try {
    // The base of a save that has not ended may never be written.
    if (!earlier_) earlier = std::make_unique<ChangeLog>(std::move(*this));
  } catch (const std::bad_alloc&) {
    // Only a save that fails would miss it.
  }
  Restart(checkpoint);
  earlier_ = std::move(earlier);
}

void ChangeLog::EndSave(int64_t checkpoint, bool saved) try {
  if (base_ != checkpoint) return;
  const std::unique_ptr<ChangeLog> earlier = std::move(earlier_);
  if (saved) return;
  if (!earlier || earlier->base_ == 0) return Restart(0);
  rows_.AddAll(earlier->rows_);
  keys_.insert(keys_.end(), earlier->keys_.begin(), earlier->keys_.end());
  base_ = earlier->base_;
} catch (const std::bad_alloc&) {
  Restart(0);
}

void ChangeLog::NoteRows(const Row* rows, int64_t count, int64_t end) try {
  if (base_ == 0) return;
  rows_.Reserve(end);
  for (int64_t i = 0; i < count; ++i) {
    if (rows[i] < kLeftOut) rows_.Add(rows[i]);
  }
} catch (const std::bad_alloc&) {
  Restart(0);
}

void ChangeLog::MoveRow(Row from, Row to) {
  rows_.Move(from, to);
  if (earlier_) earlier_->MoveRow(from, to);
}

void ChangeLog::NoteKey(int64_t key, int64_t table_size) try {
  if (base_ == 0) return;
  if (static_cast<int64_t>(keys_.size()) >= std::max(kLeastKeyLimit, table_size)) return Restart(0);
  keys_.push_back(key);
} catch (const std::bad_alloc&) {
  Restart(0);
}

void ChangeLog::DropRepeatedKeys() {
  std::sort(keys_.begin(), keys_.end());
  keys_.erase(std::unique(keys_.begin(), keys_.end()), keys_.end());
}

}  // namespace mxrec
