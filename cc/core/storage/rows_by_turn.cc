#include "cc/core/storage/rows_by_turn.h"

#include <algorithm>

#include "cc/core/base/prefetch.h"

namespace mxrec {
namespace {

// The most on average. Removing a row searches its bin.
constexpr int64_t kRowsPerBin = 128;

}  // namespace

RowsByTurn::RowsByTurn(const SlabArray& keys, int64_t expected_rows) : keys_(keys) {
  while (static_cast<int64_t>(round_) * kRowsPerBin < expected_rows) round_ *= 2;
  bins_.resize(round_);
  for (std::vector<Row>& bin : bins_) bin.reserve(expected_rows / round_ * 5 / 4);
}

size_t RowsByTurn::BinOf(uint64_t bits) const {
  const size_t bin = bits & (2 * round_ - 1);
  return bin < bins_.size() ? bin : bin - round_;
}

void RowsByTurn::Add(const Row* rows, int64_t count) {
  size_ += count;
  while (static_cast<int64_t>(bins_.size()) * kRowsPerBin < size_) Split();
  constexpr int kBurst = 64;
  for (int64_t begin = 0; begin < count; begin += kBurst) {
    const int size = std::min<int64_t>(kBurst, count - begin);
    std::vector<Row>* bins[kBurst];
    for (int i = 0; i < size; ++i) PrefetchLine(bins[i] = &bins_[BinOf(BitsOf(rows[begin + i]))]);
    for (int i = 0; i < size; ++i) PrefetchLine(bins[i]->data() + bins[i]->size());
    for (int i = 0; i < size; ++i) bins[i]->push_back(rows[begin + i]);
  }
}

void RowsByTurn::Split() {
  std::vector<Row>& upper = bins_.emplace_back();
  std::vector<Row>& lower = bins_[bins_.size() - 1 - round_];
  for (const Row row : lower) PrefetchLine(keys_.At<int64_t>(row));
  const auto stays = [this](Row row) { return (BitsOf(row) & round_) == 0; };
  const auto moved = std::partition(lower.begin(), lower.end(), stays);
  upper.assign(moved, lower.end());
  lower.erase(moved, lower.end());
  if (bins_.size() == 2 * round_) round_ *= 2;
}

void RowsByTurn::Remove(Row row) {
  std::vector<Row>& bin = bins_[BinOf(BitsOf(row))];
  *std::find(bin.begin(), bin.end(), row) = bin.back();
  bin.pop_back();
  --size_;
}

std::vector<Row> RowsByTurn::InTurn(int64_t period, int64_t turn) const {
  std::vector<Row> rows;
  if (period > static_cast<int64_t>(round_)) {
    for (const Row row : bins_[BinOf(turn)]) {
      if (static_cast<int64_t>(BitsOf(row) & (period - 1)) == turn) rows.push_back(row);
    }
    return rows;
  }
  for (size_t bin = turn; bin < bins_.size(); bin += period) {
    rows.insert(rows.end(), bins_[bin].begin(), bins_[bin].end());
  }
  return rows;
}

}  // namespace mxrec
