// Table: training and assignment.
#include <algorithm>
#include <cmath>

#include "cc/core/error.h"
#include "cc/core/new_rows.h"
#include "cc/core/row_groups.h"
#include "cc/core/table.h"

namespace mxrec {

void Table::Apply(const std::vector<KeyGradient>& lookups, float learning_rate,
                  const Workers& workers) {
  if (!std::isfinite(learning_rate)) {
    FailInvalid("The learning rate of table '", name(), "' is ", learning_rate,
                ". Give its optimizer a finite one.");
  }
  const auto lock = WriteLock();
  NewRows new_rows(*this);
  std::vector<RowList> lists;
  std::vector<std::vector<Row>> resolved;
  int64_t latest = kNoTimestamp;
  for (const KeyGradient& lookup : lookups) {
    const Row* const seen = lookup.gradient.rows;
    const int64_t ids = lookup.ids();
    lists.push_back({seen, ids});
    latest = std::max(latest, lookup.latest);
    const bool current = lookup.epoch == epoch_;
    uint32_t missing = 0;
    for (int64_t i = 0; i < ids; ++i) missing |= seen[i] == kNoRow;
    if (current && missing == 0) continue;

    Row* const rows = resolved.emplace_back(seen, seen + ids).data();
    if (!current) {
      workers.ForRanges(ids, RowsPerTask(0), [&](int64_t begin, int64_t end) {
        store_->index().FindMany(lookup.keys + begin, end - begin, rows + begin);
        for (int64_t i = begin; i < end; ++i) {
          if (seen[i] == kLeftOut || padding_.TakesNoGradient(lookup.keys[i])) rows[i] = kLeftOut;
        }
      });
    }
    new_rows.Want(lookup, rows);
    lists.back().rows = rows;
  }
  const TableClock clock = counters_.clock.After(latest);
  new_rows.Admit(clock.now);
  new_rows.Create();
  lists.push_back(new_rows.created());

  const PinnedRows pinned(*store_, lists, /*use=*/true, workers);
  new_rows.Initialize(pinned.frames(lookups.size()), /*with_values=*/true, workers);
  std::vector<BagGradient<float>> gradients;
  for (size_t i = 0; i < lookups.size(); ++i) {
    gradients.emplace_back(lookups[i].gradient).rows = pinned.frames(i);
  }
  // There are never more frames than rows.
  RowGroups<float> groups(gradients, dim(), store_->end(), workers);

  Optimizer optimizer = options_.optimizer;
  std::visit([&](auto& rule) { rule.Prepare(learning_rate, counters_.step + 1); }, optimizer);
  const auto update = ActiveKernels().update;
  const RowMemory& memory = store_->memory();
  // No task can fail, so this either updates every row or never starts.
  workers.For(groups.parts(), [&](int64_t part) {
    update({groups.Sort(part), &optimizer, options_.weight_decay, learning_rate, memory.floats(),
            memory.scalars()});
  });
  ++counters_.step;
  AdvanceClock(clock);
  new_rows.Commit(kNoTimestamp);
  for (size_t i = 0; i < lookups.size(); ++i) NoteTrained(lookups[i], lists[i].rows);
}

void Table::AdvanceClock(const TableClock& clock) {
  const bool switches = clock.follows_timestamps != counters_.clock.follows_timestamps;
  counters_.clock = clock;
  if (!switches || !store_->timed()) return;
  // Times in steps would all look ancient, so keys from before the first timestamps count from now.
  for (int64_t row = 0; row < store_->end(); ++row) store_->Time(row) = clock.now;
  pending_.SetEveryTime(clock.now);
  changes_.Restart(0);
}

void Table::NoteTrained(const KeyGradient& lookup, const Row* rows) {
  constexpr int64_t kAhead = 24;
  const int64_t ids = lookup.ids(), now = counters_.clock.now;
  changes_.NoteRows(rows, ids, store_->end());
  for (int64_t i = 0; store_->timed() && i < ids; ++i) {
    if (i + kAhead < ids && rows[i + kAhead] < kLeftOut) {
      __builtin_prefetch(&store_->Time(rows[i + kAhead]));
    }
    if (rows[i] >= kLeftOut) continue;
    int64_t& time = store_->Time(rows[i]);
    time = std::max(time, std::min(lookup.Time(i), now));
  }
}

void Table::Assign(const int64_t* keys, int64_t count, const float* values,
                   const Workers& workers) {
  std::vector<Row> rows(count);
  for (int64_t i = 0; i < count; ++i) rows[i] = padding_.IsNothing(keys[i]) ? kLeftOut : kNoRow;
  const auto lock = WriteLock();
  NewRows new_rows(*this);
  new_rows.Want(keys, count, rows.data());
  new_rows.Create();
  const PinnedRows pinned(*store_, {{rows.data(), count}, new_rows.created()}, false, workers);
  new_rows.Initialize(pinned.frames(1), /*with_values=*/false, workers);
  const Row* const frames = pinned.frames(0);
  for (int64_t i = 0; i < count; ++i) {
    if (frames[i] == kLeftOut) continue;
    std::copy_n(values + i * dim(), dim(), store_->memory().Floats(frames[i]));
  }
  new_rows.Commit(counters_.clock.now);
  changes_.NoteRows(rows.data(), count, store_->end());
}

}  // namespace mxrec
