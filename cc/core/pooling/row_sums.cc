#include "cc/core/pooling/row_sums.h"

#include <algorithm>
#include <optional>

#include "cc/core/base/for_each_where.h"
#include "cc/core/base/hash.h"
#include "cc/core/base/piles.h"

namespace mxrec {
namespace {

// The arrays that group a part of this size fit in a core's cache.
constexpr int64_t kIdsPerPart = 1 << 15;

int CountParts(int64_t ids, int dim, const Workers& workers) {
  const int64_t for_threads = std::min(workers.tasks(), 2 * ids / RowsPerTask(dim));
  return std::clamp<int64_t>(std::max(ids / kIdsPerPart, for_threads), 1, Piles::kMost - 1);
}

Buffer<uint32_t> WithSpareLanes(int64_t count) {
  return Uninitialized<uint32_t>(count + kSpareLanes);
}

}  // namespace

RowSums::RowSums(const std::vector<BagGradient<float>>& gradients, int dim, int64_t row_count,
                 const Workers& workers)
    : dim_(dim) {
  for (const BagGradient<float>& gradient : gradients) {
    starts_.push_back(CheckedIdCount(starts_.back() + gradient.reduction.bags.ids()));
    gradients_.emplace_back(gradient, dim, workers);
    has_winners_ |= gradient.winners != nullptr;
  }
  const int64_t ids = starts_.back();
  const Buffer<Row> joined = Uninitialized<Row>(gradients.size() > 1 ? ids : 0);
  for (size_t g = 0; gradients.size() > 1 && g < gradients.size(); ++g) {
    std::copy_n(gradients[g].rows, starts_[g + 1] - starts_[g], joined.get() + starts_[g]);
  }
  const Row* const rows = gradients.size() == 1 ? gradients[0].rows : joined.get();

  const Kernels& kernels = ActiveKernels();
  const uint32_t parts = CountParts(ids, dim, workers);
  parts_.resize(parts);
  // With few parts, it is fastest for each to go over all ids. One pile more takes the marks.
  std::optional<Piles> piles;
  const auto pile_of = [=](int64_t i) {
    uint32_t pile = rows[i];
    ToPart(pile, parts);
    return rows[i] < kLeftOut ? pile : parts;
  };
  if (parts > kernels.selected_at_once) piles.emplace(ids, parts + 1, pile_of, workers);
  workers.For(parts, [&](int64_t number) {
    Part& part = parts_[number];
    const Buffer<uint32_t> positions = WithSpareLanes(piles ? piles->size(number) : ids);
    part.ids =
        piles ? piles->size(number) : kernels.select(rows, ids, number, parts, positions.get());
    if (piles) std::copy_n(piles->positions(number), part.ids, positions.get());
    const Buffer<Row> own = WithSpareLanes(part.ids);
#pragma GCC unroll 4
    for (int64_t i = 0; i < part.ids; ++i) own[i] = rows[positions[i]];
    if (part.ids > 0 && kernels.last_row(own.get(), part.ids) >= row_count) FailStrayRow(row_count);
    Group({own.get(), positions.get()}, part);
  });
}

void RowSums::Group(RowsAndPositions ids, Part& part) const {
  part.positions = WithSpareLanes(part.ids);
  part.targets = WithSpareLanes(part.ids);
  const Buffer<uint32_t> summed_rows = WithSpareLanes(part.ids), terms = WithSpareLanes(part.ids);
  const Buffer<uint32_t> slots = WithSpareLanes(int64_t{1} << SlotBits(part.ids));
  // Only a sum can leave out the columns that a term did not win.
  const auto [singles, sums] = ActiveKernels().group({ids,
                                                      part.ids,
                                                      /*sums_all=*/has_winners_,
                                                      NewSalt(),
                                                      {part.targets.get(), part.positions.get()},
                                                      summed_rows.get(),
                                                      terms.get(),
                                                      slots.get()});
  part.singles = singles;
  part.summed_rows.assign(summed_rows.get(), summed_rows.get() + sums);
  SplitLongSums(terms.get(), part);
  part.sums = UninitializedFloats(part.sum_count * dim_);
}

void RowSums::SplitLongSums(const uint32_t* terms_of_sum, Part& part) {
  part.sum_count = part.summed_rows.size();
  for (uint32_t sum = 0; sum < part.summed_rows.size(); ++sum) {
    if (terms_of_sum[sum] <= kLongSum) continue;
    const uint32_t blocks = (terms_of_sum[sum] - 1) / kSumBlock + 1;
    part.long_sums.push_back({sum, static_cast<uint32_t>(part.sum_count), blocks});
    part.sum_count += blocks;
  }
  if (part.long_sums.empty()) return;
  // For a long sum, the next term's place among those of all blocks.
  std::vector<int64_t> next(part.summed_rows.size());
  for (const LongSum& each : part.long_sums) next[each.sum] = int64_t{each.first_block} * kSumBlock;
  uint32_t* const targets = part.targets.get();
  const auto is_long = [&](int64_t i) { return terms_of_sum[targets[i]] > kLongSum; };
  ForEachWhere(part.singles, part.ids, is_long,
               [&](int64_t i) { targets[i] = next[targets[i]]++ / kSumBlock; });
}

template <class Use>
void RowSums::ForEachGradient(const Part& part, int64_t begin, int64_t end, const Use& use) const {
  const uint32_t* const positions = part.positions.get();
  for (size_t g = 0; begin < end; ++g) {
    const int64_t stop =
        std::lower_bound(positions + begin, positions + end, starts_[g + 1]) - positions;
    Terms terms = gradients_[g].For(&part.targets[begin], positions + begin, stop - begin);
    terms.first_position = starts_[g];
    if (std::exchange(begin, stop) < stop) use(terms);
  }
}

// A step may not allocate, so wide rows take several passes.
void RowSums::AddBlocks(const LongSum& long_sum, float* sums) const {
  constexpr int kPass = 256;
  for (int64_t column = 0; column < dim_; column += kPass) {
    const int width = std::min<int64_t>(kPass, dim_ - column);
    double total[kPass] = {};
    const float* block = sums + int64_t{long_sum.first_block} * dim_ + column;
    for (uint32_t b = 0; b < long_sum.blocks; ++b, block += dim_) {
      for (int d = 0; d < width; ++d) total[d] += block[d];
    }
    std::copy_n(total, width, sums + int64_t{long_sum.sum} * dim_ + column);
  }
}

void RowSums::Sum(int64_t number, const FunctionRef<void(const Terms&)>& use) {
  const Part& part = parts_[number];
  float* const sums = part.sums.get();
  std::fill_n(sums, part.sum_count * dim_, 0);
  ForEachGradient(part, part.singles, part.ids,
                  [&](const Terms& terms) { ActiveKernels().scatter(terms, sums); });
  for (const LongSum& long_sum : part.long_sums) AddBlocks(long_sum, sums);
  const int64_t summed = part.summed_rows.size();
  if (summed > 0) use({part.summed_rows.data(), summed, dim_, sums, dim_});
  ForEachGradient(part, 0, part.singles, use);
}

}  // namespace mxrec
