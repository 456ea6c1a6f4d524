#include "cc/core/table/change_log.h"

#include <algorithm>
#include <new>

namespace mxrec {
namespace {

// The list of keys may grow to this, or to the size of the table if that is more.
constexpr int64_t kLeastKeyLimit = 1 << 20;

}  // namespace

void ChangeLog::NoteRows(const Row* rows, int64_t count, int64_t end) try {
  if (base_ == 0) return;
  rows_.resize((end + 63) / 64);
  for (int64_t i = 0; i < count; ++i) {
    if (rows[i] < kLeftOut) rows_[rows[i] / 64] |= uint64_t{1} << rows[i] % 64;
  }
} catch (const std::bad_alloc&) {
  Restart(0);
}

void ChangeLog::MoveRow(Row from, Row to) {
  const auto put = [this](Row row, uint64_t bit) -> uint64_t {
    if (row / 64 >= rows_.size()) return 0;
    const uint64_t old = rows_[row / 64] >> row % 64 & 1;
    rows_[row / 64] ^= (old ^ bit) << row % 64;
    return old;
  };
  put(to, put(from, 0));
}

void ChangeLog::NoteKey(int64_t key, int64_t table_size) try {
  if (base_ == 0) return;
  if (static_cast<int64_t>(keys_.size()) >= std::max(kLeastKeyLimit, table_size)) return Restart(0);
  keys_.push_back(key);
} catch (const std::bad_alloc&) {
  Restart(0);
}

int64_t ChangeLog::NextRow(int64_t from, int64_t end) const {
  for (size_t word = from / 64; word < rows_.size(); from = ++word * 64) {
    const uint64_t bits = rows_[word] >> from % 64;
    if (bits != 0) return std::min(end, from + __builtin_ctzll(bits));
  }
  return end;
}

void ChangeLog::DropRepeatedKeys() {
  std::sort(keys_.begin(), keys_.end());
  keys_.erase(std::unique(keys_.begin(), keys_.end()), keys_.end());
}

}  // namespace mxrec
