#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "cc/core/bags/bags.h"

namespace mxrec {

// What has changed in a table since one checkpoint, its base, so that a delta can hold that alone.
//
// It notes nothing until it has a base. No method throws: where memory runs out, or a delta would
// no longer be the cheaper thing to save, it forgets its base and the next save is a full one.
class ChangeLog {
 public:
  // 0 is none.
  int64_t base() const { return base_; }
  void Restart(int64_t base) {
    rows_ = {};
    keys_.clear();
    base_ = base;
  }
  int64_t bytes() const { return 8 * (rows_.size() + keys_.size()); }

  // Rows that were written. kNoRow and kLeftOut are passed over; all others are below `end`.
  void NoteRows(const Row* rows, int64_t count, int64_t end);
  // A row has taken a lower number.
  void MoveRow(Row from, Row to);
  // A key that was removed, or whose pending count changed, in a table of `table_size` keys.
  void NoteKey(int64_t key, int64_t table_size);

  // The first noted row in [from, end), or `end`.
  int64_t NextRow(int64_t from, int64_t end) const;
  void DropRepeatedKeys();
  const std::deque<int64_t>& keys() const { return keys_; }

 private:
  int64_t base_ = 0;
  std::vector<uint64_t> rows_;  // a bit for each
  std::deque<int64_t> keys_;
};

}  // namespace mxrec
