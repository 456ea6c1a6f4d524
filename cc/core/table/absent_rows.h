#pragma once

#include <vector>

#include "cc/core/table/host_table.h"

namespace mxrec {

// How many steps lie between two visits to an absent row: a power of two, and 1 in a small table.
// `keys` and `batch_ids` count those of all ranks.
int64_t DecayPeriod(int64_t keys, int dim, int64_t batch_ids);

// The rows that one step decays and penalizes although its batch lacks them.
//
// Keras does that to every row at every step, which a large table cannot afford. Here each key has
// its turn once in a period, and then takes all the period's steps at once. Turns follow from the
// key and the step count, so they are the same on any number of threads or ranks. A visit is no use
// of a key: it changes no time and no score.
//
// Its methods are called in the order below, under the table's write lock.
class HostTable::AbsentRows {
 public:
  // `weight_decay` is the share of its values that a row loses in this step.
  AbsentRows(HostTable& table, const std::vector<KeyGradient>& lookups, double weight_decay);

  // Whether this step has anything to do to absent rows. If not, the rest need not be called.
  bool wanted() const { return wanted_; }

  // `touched` has the rows of each lookup, and `ids` counts the step's ids on all ranks.
  void Choose(const std::vector<RowList>& touched, int64_t ids);
  RowList rows() const { return ListOf(rows_); }
  // Borrows the frame of each of rows().
  void Place(const Row* frames) { frames_ = frames; }

  // `like` is a job of the step's touched rows.

  // Of the penalty's gradient over all absent rows, as estimated from those whose turn it is.
  double SquaredNorm(const UpdateJob& like, const Workers& workers) const;
  // Returns whether every row could be updated. Never throws.
  bool Commit(const UpdateJob& like, const Workers& workers);

 private:
  template <class Run>
  void ForEachJob(const UpdateJob& like, const Workers& workers, Run run) const;

  HostTable& table_;
  const std::vector<KeyGradient>& lookups_;
  const double weight_decay_;
  const bool wanted_;
  int64_t keys_ = 0;  // on all ranks, before the step
  int64_t batch_ids_ = 0, period_ = 1;
  std::vector<Row> rows_;
  const Row* frames_ = nullptr;
};

}  // namespace mxrec
