#pragma once

#include <vector>

#include "cc/core/table/host_table.h"

namespace mxrec {

// Brings a table that has scores back to its bound at the end of one call, and does nothing for any
// other. Until then the call's new rows lie beyond the bound, so a call that fails has cost no key.
// Its methods are called in the order below, under the table's write lock.
class HostTable::Evictor {
 public:
  explicit Evictor(HostTable& table) : table_(table), store_(*table.store_) {}
  ~Evictor();

  // The call's own rows, which stay. Throws unless they fit. The lists must outlive this object.
  void Spare(const std::vector<RowList>& lists);
  // Chooses the lowest rows beyond `keep`, other than those of padding keys.
  void Choose(int64_t keep, const Workers& workers);
  // The same for those beyond the bound, if the table evicts when it is full.
  void ChooseExcess(const Workers& workers) {
    if (table_.evicts()) Choose(table_.options_.capacity, workers);
  }

  // None of the rest throws.

  // Starts scoring. An assignment has no `step_ids`.
  void Advance(int64_t step_ids);
  // `occurrences` is as in KeyGradient.
  void Use(RowList list, const uint32_t* occurrences = nullptr);
  // `created` rows have been scored by now. Returns the number of keys evicted.
  int64_t Commit(RowList created);

 private:
  // Returns whether it was not marked before.
  bool Mark(Row row) {
    uint64_t& word = table_.marks_[row / 64];
    const uint64_t bit = uint64_t{1} << row % 64;
    return !(std::exchange(word, word | bit) & bit);
  }
  void StartMarking();

  HostTable& table_;
  RowStore& store_;
  std::vector<RowList> spared_;
  std::vector<Row> victims_, passed_over_;
  bool marking_ = false;
  bool choosing_ = false;  // whether rows have left the queue that are not yet evicted or back
};

}  // namespace mxrec
