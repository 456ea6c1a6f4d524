#include "cc/core/table/evictor.h"

#include <algorithm>

#include "cc/core/base/prefetch.h"

namespace mxrec {

HostTable::Evictor::~Evictor() {
  if (choosing_) table_.queue_.Clear();
  if (!marking_) return;
  std::vector<uint64_t>& marks = table_.marks_;
  const auto unmark = [&](RowList list) {
    for (int64_t i = 0; i < list.count; ++i) {
      if (list.rows[i] < kLeftOut) marks[list.rows[i] / 64] = 0;
    }
  };
  size_t marked = victims_.size();
  for (const RowList list : spared_) marked += list.count;
  if (marks.size() < 4 * marked) {
    std::fill(marks.begin(), marks.end(), 0);
    return;
  }
  std::for_each(spared_.begin(), spared_.end(), unmark);
  unmark(ListOf(victims_));
}

void HostTable::Evictor::StartMarking() {
  table_.marks_.resize(store_.end() / 64 + 1);
  marking_ = true;
}

void HostTable::Evictor::Spare(const std::vector<RowList>& lists) {
  const int64_t capacity = table_.options_.capacity;
  if (!table_.evicts() || store_.size() <= capacity) return;
  spared_ = lists;
  StartMarking();
  int64_t needed = 0;
  for (const auto [rows, count] : lists) {
    for (int64_t i = 0; i < count; ++i) needed += rows[i] < kLeftOut && Mark(rows[i]);
  }
  if (needed + table_.padding_.key_count() <= capacity) return;
  std::vector<int64_t> padding = table_.options_.padding_keys;
  std::sort(padding.begin(), padding.end());
  padding.erase(std::unique(padding.begin(), padding.end()), padding.end());
  for (const int64_t key : padding) {
    const Row row = store_.index().Find(key);
    needed += row != kNoRow && !(table_.marks_[row / 64] >> row % 64 & 1);
  }
  if (needed > capacity) table_.FailCrowded(needed);
}

void HostTable::Evictor::Choose(int64_t keep, const Workers& workers) {
  const int64_t excess = store_.size() - keep;
  if (excess <= 0) return;
  victims_.reserve(excess);
  StartMarking();
  choosing_ = true;
  for (std::vector<Row> lowest; static_cast<int64_t>(victims_.size()) < excess; lowest.clear()) {
    table_.queue_.Take(store_, excess - victims_.size(), workers, lowest);
    if (lowest.empty()) return;
    for (const Row row : lowest) {
      if (table_.padding_.any_keys() && table_.padding_.IsPaddingKey(store_.Key(row))) continue;
      (Mark(row) ? victims_ : passed_over_).push_back(row);
    }
  }
}

void HostTable::Evictor::Advance(int64_t step_ids) {
  UsageClock& clock = table_.counters_.usage;
  const int64_t halvings = clock.now;
  clock.Advance(table_.options_.halving_period, step_ids);
  if (clock.policy == WhenFull::kLfu && clock.now != halvings) table_.samplers_.clear();
}

void HostTable::Evictor::Use(RowList list, const uint32_t* occurrences) {
  if (!store_.scored()) return;
  table_.NoteWeights(list, /*only_counts=*/true);
  constexpr int64_t kAhead = 32;
  const UsageClock clock = table_.counters_.usage;
  const int64_t phase = clock.Phase(table_.options_.halving_period);
  const SlabArray::View scores = store_.scores();
  const auto [rows, count] = list;
  for (int64_t i = 0; i < count; ++i) {
    if (i + kAhead < count && rows[i + kAhead] < kLeftOut) {
      PrefetchLine(scores.At<int64_t>(rows[i + kAhead]));
    }
    if (rows[i] >= kLeftOut) continue;
    int64_t& score = *scores.At<int64_t>(rows[i]);
    score = clock.Used(score, occurrences != nullptr ? occurrences[i] : 1, phase);
  }
}

int64_t HostTable::Evictor::Commit(RowList created) {
  constexpr size_t kAhead = 16;
  table_.Preserve(ListOf(victims_), {});
  // From the last down, so that the free rows are handed out in the order of the scan.
  for (size_t i = victims_.size(); i-- > 0;) {
    if (i >= 2 * kAhead) PrefetchLine(store_.keys().At<int64_t>(victims_[i - 2 * kAhead]));
    if (i >= kAhead) store_.index().Prefetch(store_.Key(victims_[i - kAhead]));
    table_.Forget(store_.Key(victims_[i]));
  }
  table_.counters_.evicted += victims_.size();
  table_.queue_.Offer(store_, ListOf(passed_over_));
  table_.queue_.Offer(store_, created);
  choosing_ = false;
  return victims_.size();
}

}  // namespace mxrec
