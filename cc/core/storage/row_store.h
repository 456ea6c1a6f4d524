#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "cc/core/storage/key_index.h"
#include "cc/core/storage/row_memory.h"
#include "cc/core/storage/row_strings.h"
#include "cc/core/storage/rows_by_turn.h"
#include "cc/core/storage/ssd/row_cache.h"

namespace mxrec {

// Keys with their rows. A row keeps its number until Compact, or until its key is erased, and
// is then reused. Not thread-safe for writers.
//
// Without a disk tier, row n lies in frame n of memory() for good. With one, see PinnedRows.
class RowStore {
 public:
  // With `timed`, each row has a time too, and with `scored` a score.
  RowStore(int floats, int scalars, bool timed = false, bool scored = false,
           const DiskOptions& disk = {});

  int64_t size() const { return index_->size(); }
  int64_t bytes() const;
  // Every row number in use is below this.
  int64_t end() const { return live_.size(); }
  const KeyIndex& index() const { return *index_; }

  // The keys must be distinct and absent. Writes their rows, whose contents are unspecified. Throws
  // std::bad_alloc, and then holds the same keys as before.
  void Insert(const int64_t* keys, int64_t count, Row* rows, const Workers& workers);
  // Returns whether the key was there. Never throws.
  bool Erase(int64_t key);
  // Moves the last rows into the free numbers, and gives the memory beyond them back. If it throws
  // std::bad_alloc, nothing has moved.
  void Compact(const FunctionRef<void(Row from, Row to)>& moved);

  // As in RowsByTurn. The first call with a period above 1 goes over all the keys.
  std::vector<Row> InTurn(int64_t period, int64_t turn);

  bool IsLive(Row row) const { return live_[row]; }
  int64_t Key(Row row) const { return *keys_.At<int64_t>(row); }
  SlabArray::View keys() const { return keys_.view(); }
  bool timed() const { return times_.item_bytes() > 0; }
  int64_t& Time(Row row) const { return *times_.At<int64_t>(row); }
  bool scored() const { return scores_.item_bytes() > 0; }
  int64_t& Score(Row row) const { return *scores_.At<int64_t>(row); }
  SlabArray::View scores() const { return scores_.view(); }
  // Erasing a key erases its row's string.
  RowStrings& strings() { return strings_; }
  const RowStrings& strings() const { return strings_; }

  const RowMemory& memory() const { return memory_; }
  // Null without a disk tier.
  RowCache* cache() const { return cache_.get(); }

  // Shows live rows where they are, in any order and from many threads. `i` indexes `rows`.
  using Visitor = std::function<void(int64_t i, RowView<const float> row)>;
  void Visit(const std::vector<Row>& rows, const Visitor& visit, const Workers& workers) const;

 private:
  // Those in [begin, end).
  std::vector<Row> LiveRows(int64_t begin, int64_t end) const;
  // Calls move(from, to) for each row that Compact moves.
  void ForEachMove(const FunctionRef<void(Row from, Row to)>& move) const;

  std::unique_ptr<KeyIndex> index_ = std::make_unique<KeyIndex>();
  RowMemory memory_;
  std::unique_ptr<RowCache> cache_;
  SlabArray keys_;  // a free row holds the number of the next free row here
  SlabArray times_, scores_;
  RowStrings strings_;
  std::vector<bool> live_;
  Row first_free_ = kNoRow;
  std::optional<RowsByTurn> turns_;  // made on demand, and dropped when it cannot be kept up
};

// Keeps lists of rows in RAM while it lives. It needs the store to itself.
class PinnedRows {
 public:
  // `use` counts towards keeping the rows in RAM afterwards.
  PinnedRows(const RowStore& store, std::vector<RowList> lists, bool use, const Workers& workers);
  ~PinnedRows();
  PinnedRows(const PinnedRows&) = delete;

  // The frame of each row of a list, with kNoRow and kLeftOut as they were.
  const Row* frames(size_t list) const {
    return cache_ != nullptr ? fetched_.frames[list].data() : lists_[list].rows;
  }
  int64_t misses() const { return fetched_.misses; }

 private:
  RowCache* const cache_;
  const std::vector<RowList> lists_;
  const Workers workers_;
  RowCache::Fetched fetched_;
};

}  // namespace mxrec
