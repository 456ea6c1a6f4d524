#include "cc/core/cuda/sorted_terms.h"

#include "cc/core/cuda/device_reduction.h"

namespace mxrec::gpu {
namespace {

void SumAllBlocks(Scratch& scratch, const Row* keys, SortedTerms& sorted) {
  RunSums& sums = sorted.sums;
  sums.blocks = scratch.Allocate<float>(sums.term_count / (kFanIn - 1) * int64_t{sums.dim});
  const float* below = nullptr;
  float* level = sums.blocks;
  for (int64_t span = kFanIn; span <= sums.term_count; span *= kFanIn) {
    ByLanes(sorted.full_packs, [&](auto lanes) {
      scratch.device().Launch(SumBlocks<lanes>{sums, keys, span, below, level});
    });
    below = std::exchange(level, level + sums.term_count / span * sums.dim);
  }
}

}  // namespace

SortedTerms SortTerms(Scratch& scratch, const std::vector<BagGradient<float>>& gradients, int dim,
                      Row row_count) {
  int64_t ids = 0;
  bool contested = false, full_packs = true;
  for (const BagGradient<float>& gradient : gradients) {
    ids = CheckedIdCount(ids + gradient.reduction.bags.ids());
    contested |= gradient.winners != nullptr;
    full_packs &= HoldsFullPacks<float>(dim, gradient.upstream, gradient.winners) &&
                  gradient.stride % kFullPack<float> == 0;
  }
  if (ids == 0) return {};

  Device& device = scratch.device();
  Census* const census = scratch.Filled<Census>(1, 0);
  Row *const keys = scratch.Allocate<Row>(ids), *const sorted_keys = scratch.Allocate<Row>(ids);
  int32_t* const numbers = scratch.Allocate<int32_t>(ids);
  int32_t* const order = scratch.Allocate<int32_t>(ids);
  Term *const terms = scratch.Allocate<Term>(ids), *const sorted_terms =
                                                       scratch.Allocate<Term>(ids);
  Contest* const contests = scratch.Allocate<Contest>(contested ? ids : 0);
  Run* const runs = scratch.Allocate<Run>(ids + 1);
  int32_t first = 0;
  for (BagGradient<float> gradient : gradients) {
    const DeviceReduction reduction(scratch, gradient.reduction);
    gradient.reduction = reduction.uploaded();
    if (gradient.stride == 0) gradient.stride = dim;
    device.Launch(ListTerms{gradient, dim, reduction.Divisors(gradient.rows), row_count, first,
                            keys, numbers, terms, contests, census});
    first += gradient.reduction.bags.ids();
  }
  device.Sort(keys, sorted_keys, numbers, order, ids, 32 - __builtin_clz(row_count | 1));

  int32_t* const run_of_term = numbers;  // which the sort is done with
  device.Launch(MarkRuns{sorted_keys, order, terms, ids, sorted_terms, run_of_term});
  device.RunningSum(run_of_term, ids);
  device.Launch(FindRuns{sorted_keys, run_of_term, ids, row_count, runs, census});
  const Census found = device.ReadOne(census);
  if (found.stray != 0) FailStrayRow(row_count);
  SortedTerms sorted{{runs, found.runs, found.terms, sorted_terms, contests, nullptr, dim},
                     full_packs};
  if (found.any_blocks != 0) SumAllBlocks(scratch, sorted_keys, sorted);
  return sorted;
}

}  // namespace mxrec::gpu
