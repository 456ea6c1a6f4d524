#include "cc/core/table/absent_rows.h"

#include <algorithm>
#include <atomic>
#include <cmath>

namespace mxrec {
namespace {

// A step can go over this many values in less time than Keras takes to start it.
constexpr int64_t kSmallTableValues = 1 << 18;
// A narrower row costs as much as one of this width.
constexpr int kLeastDim = 16;
// Visited rows go into the next delta too. With this many, they add about half to a delta of Zipf
// ids at the worst interval between saves.
constexpr int64_t kIdsPerVisit = 12;
// The usual size of a batch falls by at most this share a step. Otherwise the short batch at the
// end of an epoch would give its few rows a far longer period than the others have.
constexpr int64_t kBatchMemory = 64;

constexpr float kNoGradient[kMaxTableDim] = {};

bool SetsValues(const Optimizer& optimizer) {
  return std::visit([](const auto& rule) { return rule.kSetsValues; }, optimizer);
}

}  // namespace

int64_t DecayPeriod(int64_t keys, int dim, int64_t batch_ids) {
  // Just past a small table's size, the visits fall gradually to what the batch pays for.
  const double smalls = 1.0 * keys * std::max(dim, kLeastDim) / kSmallTableValues;
  const double least =
      std::min(smalls * smalls, 1.0 * kIdsPerVisit * keys / std::max<int64_t>(batch_ids, 1));
  int64_t period = 1;
  while (period < least) period *= 2;
  return period;
}

// A rule that sets the values from its state undoes weight decay, in Keras too.
HostTable::AbsentRows::AbsentRows(HostTable& table, const std::vector<KeyGradient>& lookups,
                                  double weight_decay)
    : table_(table),
      lookups_(lookups),
      weight_decay_(SetsValues(table.options_.optimizer) ? 0 : weight_decay),
      wanted_(table.options_.decays_absent_rows &&
              (weight_decay_ != 0 || table.options_.transform.penalizes())) {
  for (const KeyGradient& lookup : lookups) keys_ += lookup.shard_keys;
  keys_ = std::max(keys_, table.store_->size());
}

void HostTable::AbsentRows::Choose(const std::vector<RowList>& touched, int64_t ids) {
  RowStore& store = *table_.store_;
  const int64_t usual = table_.counters_.decay.batch_ids;
  batch_ids_ = std::max(ids, usual - usual / kBatchMemory);
  period_ = DecayPeriod(keys_, table_.dim(), batch_ids_);
  const uint64_t mask = period_ - 1, turn = table_.counters_.step & mask;
  rows_ = store.InTurn(period_, turn);

  std::vector<uint64_t>& marks = table_.marks_;
  marks.resize(store.end() / 64 + 1);
  for (size_t l = 0; l < lookups_.size(); ++l) {
    const auto [rows, count] = touched[l];
    for (int64_t i = 0; i < count; ++i) {
      if ((TurnBits(lookups_[l].keys[i]) & mask) != turn || rows[i] >= kLeftOut) continue;
      marks[rows[i] / 64] |= uint64_t{1} << rows[i] % 64;
    }
  }
  // Every marked row is among rows_, so this clears all the marks.
  const Padding& padding = table_.padding_;
  const auto is_spared = [&](Row row) {
    const uint64_t bit = uint64_t{1} << row % 64;
    return (std::exchange(marks[row / 64], marks[row / 64] & ~bit) & bit) ||
           (padding.any_keys() && padding.IsPaddingKey(store.Key(row)));
  };
  rows_.erase(std::remove_if(rows_.begin(), rows_.end(), is_spared), rows_.end());
}

template <class Run>
void HostTable::AbsentRows::ForEachJob(const UpdateJob& like, const Workers& workers,
                                       Run run) const {
  const int dim = table_.dim();
  workers.ForRanges(rows_.size(), RowsPerTask(dim), [&](int64_t begin, int64_t end) {
    UpdateJob job = like;
    job.gradients = {frames_ + begin, end - begin, dim, kNoGradient, /*stride=*/0};
    run(job);
  });
}

double HostTable::AbsentRows::SquaredNorm(const UpdateJob& like, const Workers& workers) const {
  SquareSum total;
  ForEachJob(like, workers, [&](const UpdateJob& job) { total.Add(job); });
  return total.value() * period_;
}

bool HostTable::AbsentRows::Commit(const UpdateJob& like, const Workers& workers) {
  // In the first period, a row has missed only the steps so far.
  const int64_t steps = std::min(period_, table_.counters_.step + 1);
  UpdateJob visit = like;
  visit.weight_decay = 1 - std::pow(1 - weight_decay_, steps);
  visit.learning_rate = 1;
  // Without a penalty there is no gradient, and the rule and its state stay out of it.
  Optimizer rule = like.transform.penalizes() ? *like.optimizer : TableOptions().optimizer;
  visit.optimizer = &rule;
  if (!like.transform.penalizes()) {
    visit.transform = {};
  } else if (steps > 1) {
    visit.repeats = steps;
    const auto repeat = [&](auto& each) {
      each.Repeat(steps);
      visit.transform.scale *= each.gradient_scale;
    };
    std::visit(repeat, rule);
  }
  std::atomic<bool> all{true};
  ForEachJob(visit, workers, [&](const UpdateJob& job) {
    if (!ActiveKernels().update(job)) all = false;
  });
  table_.changes_.NoteRows(rows_.data(), rows_.size(), table_.store_->end());
  DecayCounters& counters = table_.counters_.decay;
  counters.batch_ids = batch_ids_;
  counters.initial_scale *= std::clamp(1 - weight_decay_, -1.0, 1.0);
  return all;
}

}  // namespace mxrec
