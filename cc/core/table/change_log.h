#pragma once

#include <cstdint>
#include <deque>
#include <memory>

#include "cc/core/table/row_set.h"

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
    earlier_.reset();
    base_ = base;
  }
  int64_t bytes() const {
    return rows_.bytes() + 8 * keys_.size() + (earlier_ ? earlier_->bytes() : 0);
  }

  // Restarts from a checkpoint that is yet to be written, and sets aside what it has noted so far.
  void BeginSave(int64_t checkpoint);
  // Unless the checkpoint was `saved`, the log goes back to its old base, and has all the changes.
  void EndSave(int64_t checkpoint, bool saved);

  // Rows that were written. kNoRow and kLeftOut are passed over; all others are below `end`.
  void NoteRows(const Row* rows, int64_t count, int64_t end);
  // A row has taken a lower number.
  void MoveRow(Row from, Row to);
  // A key that was removed, or whose pending count changed, in a table of `table_size` keys.
  void NoteKey(int64_t key, int64_t table_size);

  const RowSet& rows() const { return rows_; }
  void DropRepeatedKeys();
  const std::deque<int64_t>& keys() const { return keys_; }

 private:
  int64_t base_ = 0;
  RowSet rows_;
  std::deque<int64_t> keys_;
  std::unique_ptr<ChangeLog> earlier_;  // while a save is under way
};

}  // namespace mxrec
