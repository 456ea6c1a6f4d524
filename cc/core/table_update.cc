// Table: the two calls that create rows.
#include <algorithm>
#include <cmath>

#include "cc/core/error.h"
#include "cc/core/row_groups.h"
#include "cc/core/table.h"

namespace mxrec {

// Gives rows to the keys of one call that have none, and takes them back unless Commit is reached.
class Table::NewRows {
 public:
  explicit NewRows(Table& table) : table_(table), store_(*table.store_) {}
  ~NewRows() {
    // In reverse, so that the same rows are handed out in the same order next time.
    for (auto row = created_.rbegin(); row != created_.rend(); ++row) {
      store_.Erase(store_.Key(*row));
    }
  }

  // Notes each entry of `rows` that is kNoRow, for Create to fill in.
  void Want(const int64_t* keys, Row* rows, int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      if (rows[i] == kNoRow) wanted_.push_back({keys[i], rows + i});
    }
  }

  // Creates the rows in the order wanted, with fresh optimizer state.
  void Create(bool with_initial_values, const Workers& workers) {
    CheckRoom();
    created_.reserve(wanted_.size());
    for (size_t i = 0; i < wanted_.size(); ++i) {
      if (i + 16 < wanted_.size()) store_.index().Prefetch(wanted_[i + 16].key);
      Row row = store_.index().Find(wanted_[i].key);
      if (row == kNoRow) created_.push_back(row = store_.Insert(wanted_[i].key));
      *wanted_[i].row = row;
    }
    // The first write to a page clears it, so a task covers a few huge pages of its own.
    const int64_t grain = 16 * RowsPerTask(table_.dim());
    workers.ForRanges(created_.size(), grain, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const Row row = created_[i];
        table_.WriteState(store_, row, table_.layout_.initial_state.data());
        if (!with_initial_values) continue;
        table_.options_.initializer.Fill(table_.counters_.seed, store_.Key(row), table_.dim(),
                                         store_.Floats(row));
      }
    });
  }

  void Commit() {
    table_.counters_.inserted += created_.size();
    created_.clear();
  }

 private:
  struct Wanted {
    int64_t key;
    Row* row;
  };

  void CheckRoom() const {
    const int64_t room = table_.options_.capacity - store_.size();
    if (static_cast<int64_t>(wanted_.size()) <= room) return;
    std::vector<int64_t> absent;
    for (const Wanted& wanted : wanted_) {
      if (store_.index().Find(wanted.key) == kNoRow) absent.push_back(wanted.key);
    }
    const int64_t needed = CountDistinct(absent);
    if (needed > room) table_.FailFull(store_.size() + needed);
  }

  Table& table_;
  RowStore& store_;
  std::vector<Wanted> wanted_;
  std::vector<Row> created_;
};

void Table::Apply(const std::vector<KeyGradient>& lookups, float learning_rate,
                  const Workers& workers) {
  if (!std::isfinite(learning_rate)) {
    FailInvalid("The learning rate of table '", name(), "' is ", learning_rate,
                ". Give its optimizer a finite one.");
  }
  const auto lock = WriteLock();
  NewRows new_rows(*this);
  std::vector<BagGradient<float>> gradients;
  std::vector<std::vector<Row>> resolved;
  resolved.reserve(lookups.size());
  for (const KeyGradient& lookup : lookups) {
    gradients.push_back(lookup.gradient);
    const Row* const seen = lookup.gradient.rows;
    const int64_t ids = lookup.gradient.reduction.bags.ids();
    const bool current = lookup.epoch == epoch_;
    uint32_t missing = 0;
    for (int64_t i = 0; i < ids; ++i) missing |= seen[i] == kNoRow;
    if (current && missing == 0) continue;

    Row* const rows = resolved.emplace_back(seen, seen + ids).data();
    for (int64_t i = 0; !current && i < ids; ++i) {
      const int64_t key = lookup.keys[i];
      const bool padding = rows[i] == kLeftOut || key == options_.padding_idx || IsPaddingKey(key);
      rows[i] = padding ? kLeftOut : kNoRow;
    }
    new_rows.Want(lookup.keys, rows, ids);
    gradients.back().rows = rows;
  }
  new_rows.Create(/*with_initial_values=*/true, workers);
  RowGroups<float> groups(gradients, dim(), store_->end(), workers);

  Optimizer optimizer = options_.optimizer;
  std::visit([&](auto& rule) { rule.Prepare(learning_rate, counters_.step + 1); }, optimizer);
  const auto update = ActiveKernels().update;
  // No task can fail, so this either updates every row or never starts.
  workers.For(groups.parts(), [&](int64_t part) {
    update({groups.Sort(part), &optimizer, options_.weight_decay, learning_rate, store_->floats(),
            store_->scalars()});
  });
  new_rows.Commit();
  ++counters_.step;
}

void Table::Assign(const int64_t* keys, int64_t count, const float* values,
                   const Workers& workers) {
  std::vector<Row> rows(count);
  for (int64_t i = 0; i < count; ++i) rows[i] = keys[i] == options_.padding_idx ? kLeftOut : kNoRow;
  const auto lock = WriteLock();
  NewRows new_rows(*this);
  new_rows.Want(keys, rows.data(), count);
  new_rows.Create(/*with_initial_values=*/false, workers);
  for (int64_t i = 0; i < count; ++i) {
    if (rows[i] != kLeftOut) std::copy_n(values + i * dim(), dim(), store_->Floats(rows[i]));
  }
  new_rows.Commit();
}

}  // namespace mxrec
