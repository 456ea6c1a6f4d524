// Adds up the terms of a gradient by row. See kernels_inl.h for how it is included.
#pragma once

#include "cc/core/kernels/kernels.h"

namespace mxrec {
namespace {

inline constexpr int kTermsAhead = 8;

template <bool kFirst, class A>
[[gnu::always_inline]] inline void AddTerm(const Source<A> source, int dim, A* __restrict sum) {
  if (source.winners == nullptr) {
#pragma omp simd
    for (int d = 0; d < dim; ++d)
      sum[d] = (kFirst ? 0 : sum[d]) + source.coefficient * source.upstream[d];
  } else {
#pragma omp simd
    for (int d = 0; d < dim; ++d) {
      const A term = source.coefficient * source.upstream[d];
      sum[d] = (kFirst ? 0 : sum[d]) + (source.winners[d] == source.position ? term : 0);
    }
  }
}

// Sums `dim` columns of items [begin, end), in the order of their ids, whatever the threads do.
template <class A>
[[gnu::always_inline]] inline void SumTerms(const Runs<A>& runs, uint32_t begin, uint32_t end,
                                            int64_t column, int dim, A* __restrict sum) {
  const uint32_t last = runs.runs[runs.count].index - 1;
  const int bytes = std::min<int64_t>(dim * sizeof(A), kMostPrefetchedBytes);
  const auto source = [&](uint32_t i) __attribute__((always_inline)) {
    const Item ahead = runs.items[std::min(i + kTermsAhead, last)];
    PrefetchBytes(runs.sources[ahead.index].upstream + column, bytes);
    Source<A> term = runs.sources[runs.items[i].index];
    term.upstream += column;
    if (term.winners != nullptr) term.winners += column;
    return term;
  };
  AddTerm<true>(source(begin), dim, sum);
  while (++begin < end) AddTerm<false>(source(begin), dim, sum);
}

// See long_sums.h. Wide rows take several passes, as a step may not allocate.
template <int kDim, class A>
[[gnu::noinline]] void SumLongRun(const Runs<A> runs, uint32_t begin, uint32_t end, A* sum) {
  constexpr int kPass = kDim > 0 ? kDim : 1024;
  for (int64_t column = 0; column < (kDim > 0 ? kDim : runs.dim); column += kPass) {
    const int width = kDim > 0 ? kDim : std::min<int64_t>(kPass, runs.dim - column);
    double total[kPass] = {};
    for (uint32_t i = begin; i < end; i += kSumBlock) {
      alignas(kCacheLine) A block[kPass];
      SumTerms(runs, i, std::min(i + kSumBlock, end), column, width, block);
      for (int d = 0; d < width; ++d) total[d] += block[d];
    }
    for (int d = 0; d < width; ++d) sum[column + d] = total[d];
  }
}

// kDim is the row width where it is fixed at compile time, else 0.
template <int kDim, class A>
[[gnu::always_inline]] inline void SumRun(const Runs<A>& runs, int64_t r, A* __restrict sum) {
  const uint32_t begin = runs.runs[r].index, end = runs.runs[r + 1].index;
  if (__builtin_expect(end - begin > kLongSum, false))
    return SumLongRun<kDim>(runs, begin, end, sum);
  SumTerms(runs, begin, end, 0, kDim > 0 ? kDim : runs.dim, sum);
}

// At a fixed width, each sum stays in registers until it is whole.
template <int kDim, class A>
void MergeRows(const Runs<A> runs, A* out) {
  for (int64_t r = 0; r < runs.count; ++r, out += runs.dim) {
    PrefetchBytes(out + std::min<int64_t>(kStridedAhead, runs.count - 1 - r) * kDim,
                  kDim * sizeof(A));
    alignas(kCacheLine) A sum[std::max(kDim, 1)];
    SumRun<kDim>(runs, r, kDim > 0 ? sum : out);
    __builtin_memcpy(out, sum, kDim * sizeof(A));
  }
}

template <class A>
void Merge(const Runs<A>& runs, A* out) {
  if constexpr (std::is_same_v<A, float>) {
    switch (runs.dim) {
      case 16:
        return MergeRows<16>(runs, out);
      case 32:
        return MergeRows<32>(runs, out);
      case 64:
        return MergeRows<64>(runs, out);
    }
  }
  MergeRows<0>(runs, out);
}

// kIsPlain says that the terms have none of the optional arrays but `positions`.
template <int kDim, bool kIsPlain>
void ScatterTerms(const Terms terms, float* sums) {
  if (kIsPlain && (terms.bags || terms.coefficients || terms.winners || !terms.positions)) {
    return ScatterTerms<kDim, false>(terms, sums);
  }
  const int64_t dim = kDim > 0 ? kDim : terms.dim;
  const int bytes = std::min<int>(dim * sizeof(float), kMostPrefetchedBytes);
  const int64_t distance = bytes > kCacheLine ? kTermsAhead : 2 * kStridedAhead;
  const auto add = [&](int64_t i) __attribute__((always_inline)) {
    AddTerm<false>(terms[i], dim, sums + terms.targets[i] * dim);
  };
  int64_t i = 0;
  for (; i + distance < terms.count; ++i) {
    PrefetchBytes(terms.UpstreamOf(i + distance), bytes);
    if (bytes > kCacheLine) PrefetchBytes(sums + terms.targets[i + distance] * dim, bytes);
    add(i);
  }
  for (; i < terms.count; ++i) add(i);
}

void Scatter(const Terms& terms, float* sums) {
  switch (terms.dim) {
    case 8:
      return ScatterTerms<8, true>(terms, sums);
    case 16:
      return ScatterTerms<16, true>(terms, sums);
    case 32:
      return ScatterTerms<32, true>(terms, sums);
    case 64:
      return ScatterTerms<64, true>(terms, sums);
    default:
      return ScatterTerms<0, false>(terms, sums);
  }
}

}  // namespace
}  // namespace mxrec
