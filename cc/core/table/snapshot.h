#pragma once

#include <array>
#include <deque>
#include <exception>
#include <vector>

#include "cc/core/base/buffer.h"
#include "cc/core/table/host_table.h"
#include "cc/core/table/row_set.h"

namespace mxrec {

// A table as it was at one moment, which is read in pieces while the table goes on changing.
//
// It copies on write. A row stays in the table until it is read, unless a call is about to change
// it: then its old contents join the *backlog*, which the next piece takes. Every method needs the
// table's write lock, except that one thread may read pieces under the read lock.
class HostTable::Snapshot final : PendingKeys::Watcher {
 public:
  Snapshot(HostTable& table, const SnapshotRequest& request);
  ~Snapshot() { Close(); }

  int64_t checkpoint() const { return request_.checkpoint; }
  int64_t backlog() const { return row_backlog_ + count_backlog_; }
  // Whether it has anything left to lose.
  bool is_open() const { return is_open_; }

  // Whether the copies of these rows would be within the limit of the backlog.
  bool HasRoomFor(RowList list) const;
  // Comes before any change to these rows. Never throws: a failure is the reader's to see.
  void Preserve(RowList list, const Workers& workers);
  // A row has taken a lower number.
  void MoveRow(Row from, Row to);
  // The table is about to change in a way that it cannot follow. The reader gets an error.
  void Spoil();

  Exported Read(int64_t max_bytes, const AllocateExport& allocate, const Workers& workers);

 private:
  // Rows as they were. `times` and `scores` are empty where the table has none.
  struct Copies {
    std::vector<int64_t> keys, times, scores;
    KeyStrings strings;
    Buffer<float> records;
    int64_t bytes = 0;
  };

  int64_t RowBytes() const;
  Copies Copy(const std::vector<Row>& rows) const;
  void BeforeChange(int segment, const PendingKeys::Entry& before) override;
  void NoteBacklog();
  void Break(std::exception_ptr error);
  void Close();

  // Each adds to the piece, up to about `room` bytes. The first two return the bytes added.
  int64_t ReadChangedKeys(int64_t room, Exported& piece);
  int64_t ReadCounts(int64_t room, Exported& piece);
  void ReadCopies(int64_t room, const AllocateExport& allocate, Exported& piece);
  void ReadRows(int64_t room, const AllocateExport& allocate, const Workers& workers,
                Exported& piece);

  HostTable& table_;
  const SnapshotRequest request_;
  const TableCounters counters_;
  const char* const rule_;
  bool is_open_ = true;
  std::exception_ptr error_;

  // The rows that are still as they were, and unread. None is below `next_row_`.
  RowSet unread_;
  Row next_row_ = 0;
  std::deque<Copies> copies_;
  int64_t row_backlog_ = 0;

  // In a delta, the keys without a row whose state has changed. A count of 0 is a removal.
  std::deque<PendingKeys::Entry> changed_keys_;
  // Otherwise the pending keys are read by segment. For those that are unread, these are the
  // entries that have been replaced since, oldest first, with a count of 0 for an absent key.
  int next_segment_ = PendingKeys::kSegments;
  std::array<std::vector<PendingKeys::Entry>, PendingKeys::kSegments> replaced_;
  int64_t count_backlog_ = 0;
};

}  // namespace mxrec
