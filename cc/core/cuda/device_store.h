#pragma once

#include <vector>

#include "cc/core/cuda/scratch.h"
#include "cc/core/storage/row_layout.h"

namespace mxrec::gpu {

// Keys with their rows, in device memory. The rows are numbered from 0 to size() - 1, and lie in
// slabs, so growing copies none. Not thread-safe for writers.
class DeviceStore {
 public:
  // It is never to hold many more than `capacity` rows.
  DeviceStore(Device& device, int dim, const RowLayout& layout, int64_t capacity);

  int64_t size() const { return size_; }
  int64_t bytes() const;
  // Both hold until the next change.
  const IndexView& index() const { return index_; }
  const RowsView& rows() const { return rows_; }

  // `keys` are in host memory. Gives kNoRow for those that are absent.
  std::vector<Row> Find(const int64_t* keys, int64_t count) const;

  // Makes room for rows past the last, which may then be written though no key has them yet.
  void Reserve(int64_t more);
  // Gives such rows to the keys written in them.
  void Append(int64_t count);
  // Frees the slabs past the last row.
  void Trim();

  // The last rows move into the numbers that a removal frees.
  struct Removal {
    int64_t count = 0, moves = 0;
    const Row *rows = nullptr, *from = nullptr, *to = nullptr;
  };
  // `rows` must rise. The plan is for when `appended` more rows have been added.
  Removal Plan(Scratch& scratch, const std::vector<Row>& rows, int64_t appended) const;
  void Remove(const Removal& removal);

  void ForgetChanges();
  // Adds the changed rows from `first` on to `rows`, until it has `most`. Returns where it stopped.
  int64_t ListChanged(int64_t first, int64_t most, std::vector<Row>& rows) const;

 private:
  int64_t slab_rows() const { return int64_t{1} << rows_.shift; }
  int64_t slot_count() const { return index_.mask + 1; }
  void AddSlabs(int64_t rows);
  // Builds an index of the present keys, with room for `keys` in all.
  void Reindex(int64_t keys);

  Device& device_;
  int64_t size_ = 0;
  std::vector<Array<char>> slabs_;
  Array<char*> slab_addresses_;
  int64_t most_slabs_ = 0;  // that those have room for
  RowsView rows_;
  Array<IndexView::Slot> slots_;
  int64_t used_slots_ = 0;  // with those of erased keys
  IndexView index_{nullptr, 0, NewSalt()};
};

// Numbers the distinct keys of the ids whose row is kNoRow. It waits to learn how many there are.
struct WantedKeys {
  WantedKeys(Scratch& scratch, const int64_t* keys, Row* rows, int64_t ids);

  WantedIds ids;
  int64_t distinct = 0;
};

}  // namespace mxrec::gpu
