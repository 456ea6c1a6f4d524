#pragma once

#include <vector>

#include "cc/core/table/host_table.h"

namespace mxrec {

// Gives rows to the keys of one call that have none, and takes them back unless Commit is reached.
// Its methods are called in the order below, under the table's write lock.
class HostTable::NewRows {
 public:
  explicit NewRows(HostTable& table) : table_(table), store_(*table.store_) {}
  ~NewRows();

  // Notes each of the source's ids whose entry in `rows` is kNoRow.
  void Want(const KeyGradient& source, Row* rows);
  void Want(const int64_t* keys, int64_t count, Row* rows);
  // Counts the wanted keys, and drops those that stay below the table's access threshold.
  void Admit(int64_t now);
  // Fills in the entries of `rows`, in the order wanted. The caller is to erase `leaving` rows.
  void Create(int64_t leaving = 0);
  RowList created() const { return ListOf(created_); }
  // Gives each of these rows its string, if it has none and the table keeps them.
  void KeepStrings(RowList rows, const std::string_view* strings);
  // `frames` are those of created(). They get fresh optimizer state.
  void Initialize(const Row* frames, bool with_values, const Workers& workers) const;
  // New rows are given this time, and the score of their pending counts. Never throws.
  void Commit(int64_t time);

 private:
  struct Wanted {
    Row* row;
    int64_t time;
    uint32_t occurrences;
  };

  void CheckRoom(int64_t leaving) const;
  void BoundPending();

  HostTable& table_;
  RowStore& store_;
  std::vector<int64_t> keys_;
  std::vector<Wanted> wanted_;  // one for each of keys_
  std::vector<PendingKeys::Entry> still_pending_;
  std::vector<Row> created_, given_strings_;
  bool committed_ = false;
};

}  // namespace mxrec
