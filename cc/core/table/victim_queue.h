#pragma once

#include <cstdint>
#include <vector>

#include "cc/core/base/hash.h"
#include "cc/core/storage/row_store.h"
#include "cc/core/table/usage.h"

namespace mxrec {

// Gives a store's rows in the exact order of their scores, and at equal scores in that of their
// keys' hashes. No row number has a say, so a restored table evicts as the saved one would have.
//
// It is only a cache: a scan of the scores lists the lowest sixteenth, and the list is sorted no
// further than Take needs, as in an incremental quicksort. Using a key costs it nothing. Its entry
// is found to be too low when it comes up, and goes back in with the new score.
class VictimQueue {
 public:
  int64_t bytes() const;
  void Clear() { levels_ = {}; }

  // Appends at most `most` of the lowest rows that have not been taken, or none if there are no
  // more. A row may come twice. If it throws std::bad_alloc, the queue must be cleared.
  void Take(const RowStore& store, int64_t most, const Workers& workers, std::vector<Row>& rows);
  // For a row that has been given a key, or that was taken and stays. Never throws.
  void Offer(const RowStore& store, RowList list);

 private:
  using Rank = unsigned __int128;
  static constexpr Rank kEnd = Rank{kUnscored} << 64;

  struct [[gnu::packed]] Entry {
    Rank rank;
    Row row;
  };
  // Its entries are below `ceiling`, and not below that of the next level.
  struct Level {
    Rank ceiling;
    std::vector<Entry> entries;
  };

  static Rank RankOf(const RowStore& store, Row row) {
    return static_cast<Rank>(store.Score(row)) << 64 | Mix64(store.Key(row));
  }
  void Push(Entry entry);
  std::vector<Entry> Pop(int64_t most);
  // Lists the next rows above the ceiling.
  void Scan(const RowStore& store, const Workers& workers);

  // Every row below the first one's ceiling has an entry at or below its own rank, or was taken.
  std::vector<Level> levels_;
  int64_t most_entries_ = 0;
};

}  // namespace mxrec
