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

  // Looks up each of the source's ids whose entry in `rows` is kNoRow, and notes those that stay
  // so.
  void Want(const KeyGradient& source, Row* rows, const Workers& workers);
  void Want(const int64_t* keys, int64_t count, Row* rows, const Workers& workers);
  // Counts the wanted keys, and drops those that stay below the table's access threshold.
  void Admit(int64_t now, const Workers& workers);
  // Fills in the entries of `rows`, in the order wanted. The caller is to erase `leaving` rows.
  void Create(const Workers& workers, int64_t leaving = 0);
  RowList created() const { return {created_.get(), created_count_}; }
  // Gives each of these rows its string, if it has none and the table keeps them.
  void KeepStrings(RowList rows, const std::string_view* strings);
  // `frames` are those of created(). They get fresh optimizer state.
  void Initialize(const Row* frames, bool with_values, const Workers& workers) const;
  // New rows are given this time, and the score of their pending counts. Never throws.
  void Commit(int64_t time);

 private:
  // Some of one source's ids, which one task takes.
  struct Stretch {
    size_t source;
    Row* rows;  // of the whole source
    int64_t begin, end;
    int64_t first_wanted = 0;  // how many are wanted before it
  };

  // Lists the wanted ids in keys_ and entries_, once.
  void Collect(const Workers& workers);
  void CheckRoom(int64_t needed, int64_t leaving) const;
  void BoundPending();

  HostTable& table_;
  RowStore& store_;
  std::vector<KeyGradient> sources_;
  std::vector<Stretch> stretches_;  // those with any wanted id
  int64_t wanted_ = 0;
  Buffer<int64_t> keys_;
  Buffer<Row*> entries_;
  std::vector<PendingKeys::Entry> still_pending_;
  Buffer<Row> created_;
  int64_t created_count_ = 0;
  std::vector<Row> given_strings_;
  bool committed_ = false;
};

}  // namespace mxrec
