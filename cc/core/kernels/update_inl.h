// Sums each row's gradient and applies it at once. See kernels_inl.h for how it is included.
#pragma once

#include "cc/core/kernels/kernels.h"
#include "cc/core/kernels/overflow_inl.h"
#include "cc/core/kernels/repeat_inl.h"
#include "cc/core/kernels/rounding_inl.h"
#include "cc/core/kernels/row_prefetch_inl.h"
#include "cc/core/kernels/vector_inl.h"

namespace mxrec {
namespace {

// How many rows ahead an update prefetches. Flat from half to twice this on Zen 3 and Zen 5 EPYCs,
// with Adagrad at dim 64. The second level has room for more rows.
[[gnu::always_inline]] inline int RowsAhead(int row_bytes) {
  const int rows = std::clamp<int>(kBytesAhead / 2 / row_bytes, 8, 16);
  return kRowCache == Cache::kFirstLevel ? rows : 2 * rows;
}
inline constexpr int kRowsAheadAgain = 3;
inline constexpr int kTermsAhead = 8;
inline constexpr int kPagesAhead = 32;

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

template <int kDim>
void ScatterTerms(const BagGradient<float> gradient, const uint32_t* numbers, int any_dim,
                  float* sums) {
  const int64_t dim = kDim > 0 ? kDim : any_dim;
  const Bags& bags = gradient.reduction.bags;
  const int bytes = std::min<int>(dim * sizeof(float), kMostPrefetchedBytes);
  const int64_t stride = gradient.stride != 0 ? gradient.stride : dim;
  if (bags.one_id_each() && gradient.reduction.weights == nullptr && gradient.winners == nullptr) {
    // Every divisor is 1. A loop this short keeps many of the strided reads in flight.
    for (int64_t i = 0, ids = bags.ids(); i < ids; ++i) {
      PrefetchBytes(gradient.upstream + std::min(i + kStridedAhead, ids - 1) * stride, bytes);
      const Source<float> term{gradient.upstream + i * stride, nullptr, gradient.scale, 0};
      AddTerm<false>(term, dim, sums + numbers[i] * dim);
    }
    return;
  }
  for (int64_t bag = 0, i = 0; bag < bags.count(); ++bag) {
    PrefetchBytes(gradient.upstream + std::min(bag + kTermsAhead, bags.count() - 1) * stride,
                  bytes);
    const float divisor = gradient.Divisor(bag);
    const int32_t* const winners = gradient.winners ? gradient.winners + bag * dim : nullptr;
    for (const int64_t end = bags.Start(bag + 1); i < end; ++i) {
      const Source<float> term{gradient.upstream + bag * stride, winners,
                               gradient.scale * gradient.Share(i, divisor),
                               static_cast<int32_t>(i)};
      AddTerm<false>(term, dim, sums + numbers[i] * dim);
    }
  }
}

void Scatter(const BagGradient<float>& gradient, const uint32_t* numbers, int dim, float* sums) {
  switch (dim) {
    case 8:
      return ScatterTerms<8>(gradient, numbers, dim, sums);
    case 16:
      return ScatterTerms<16>(gradient, numbers, dim, sums);
    case 32:
      return ScatterTerms<32>(gradient, numbers, dim, sums);
    default:
      return ScatterTerms<0>(gradient, numbers, dim, sums);
  }
}

// Run r's summed gradient, which is written to `sum` unless the job has it already.
template <int kDim>
[[gnu::always_inline]] inline const float* GradientOf(const UpdateJob& job, int64_t r, float* sum) {
  const int64_t dim = kDim > 0 ? kDim : job.runs.dim;
  if (job.sums != nullptr) return job.sums + job.runs.runs[r].index * dim;
  SumRun<kDim>(job.runs, r, sum);
  return sum;
}

template <int kDim, int kLanes>
void AddSquaresOfRows(const UpdateJob job, ExactSum& total) {
  const Runs<float>& runs = job.runs;
  const int dim = kDim > 0 ? kDim : runs.dim;
  const int bytes = std::min<int>(FloatsOf(job.type, dim) * sizeof(float), kMostPrefetchedBytes);
  const int distance = RowsAhead(bytes);
  alignas(kCacheLine) float sum[kDim > 0 ? kDim : kMaxTableDim], wide[std::size(sum)];
  for (int64_t r = 0; r < runs.count; ++r) {
    const float* gradient = GradientOf<kDim>(job, r, sum);
    if (job.transform.penalizes()) {
      const Row ahead = runs.runs[std::min(r + distance, runs.count - 1)].row;
      PrefetchBytes<kRowCache>(job.rows.At<float>(ahead), bytes);
      const Row row = runs.runs[r].row;
      const bool half_width = job.type != RowType::kFloat32;
      if (half_width) Widen<kLanes, kDim>(job.type, job.rows.At<uint16_t>(row), dim, wide);
      gradient =
          job.transform.Apply(gradient, half_width ? wide : job.rows.At<float>(row), dim, sum);
    }
    total.Add(SumOfSquares(gradient, dim));
  }
}

template <int kLanes>
void AddSquares(const UpdateJob& job, ExactSum& total) {
  switch (job.runs.dim) {
    case 16:
      return AddSquaresOfRows<16, kLanes>(job, total);
    case 32:
      return AddSquaresOfRows<32, kLanes>(job, total);
    case 64:
      return AddSquaresOfRows<64, kLanes>(job, total);
    default:
      return AddSquaresOfRows<0, kLanes>(job, total);
  }
}

template <class Rule, int kDim, int kLanes, bool kGuarded>
bool UpdateRows(const UpdateJob job, const Rule rule) {
  const Runs<float>& runs = job.runs;
  const int dim = kDim > 0 ? kDim : runs.dim;
  if (dim < 1) __builtin_unreachable();
  const bool half_width = kGuarded && job.type != RowType::kFloat32;
  const int value_floats = half_width ? FloatsOf(job.type, dim) : dim,
            vectors = dim * Rule::kVectors;
  const int bytes = std::min<int>((value_floats + vectors) * sizeof(float), kMostPrefetchedBytes);
  const int distance = RowsAhead(bytes);
  alignas(kCacheLine) float sum[kDim > 0 ? kDim : kMaxTableDim];
  alignas(kCacheLine) float wide[kGuarded ? std::size(sum) : 1];
  alignas(kCacheLine) float before[std::size(sum) * (1 + Rule::kVectors) + Rule::kScalars];
  const bool transforms = job.transform.any();
  bool all = true;

  for (int64_t r = -kPagesAhead; r < runs.count; ++r) {
    // A prefetch that misses the TLB holds up all that follows it, so many rows take theirs at
    // once.
    if (r % kPagesAhead == 0) {
      const int64_t end = std::min(r + 2 * kPagesAhead, runs.count);
      for (int64_t far = r + kPagesAhead; far < end; ++far)
        PrefetchLine<kRowCache>(job.rows.At<float>(runs.runs[far].row));
    }
    if (r + distance >= 0 && r + distance < runs.count) {
      const Row ahead = runs.runs[r + distance].row;
      PrefetchBytes<kRowCache>(job.rows.At<float>(ahead), bytes);
      if constexpr (Rule::kScalars > 0) PrefetchLine(job.scalars.At<float>(ahead));
      if (half_width) PrefetchLine(job.keys.At(ahead));
    }
    if (r < 0) continue;

    // A first level with no room for another miss drops a prefetch, so a wide row is asked for
    // again.
    if (kRowCache == Cache::kFirstLevel && bytes > 2 * kCacheLine &&
        r + kRowsAheadAgain < runs.count) {
      PrefetchBytes(job.rows.At<float>(runs.runs[r + kRowsAheadAgain].row), bytes);
    }

    const float* gradient = GradientOf<kDim>(job, r, sum);
    const Row row = runs.runs[r].row;
    float* const values = half_width ? wide : job.rows.At<float>(row);
    float* const state = job.rows.At<float>(row) + value_floats;
    float* const scalars = Rule::kScalars > 0 ? job.scalars.At<float>(row) : nullptr;
    if constexpr (kGuarded) {
      if (half_width) Widen<kLanes, kDim>(job.type, job.rows.At<uint16_t>(row), dim, values);
      CopyRow<kLanes>(values, dim, before);
      if constexpr (Rule::kVectors > 0) CopyRow<kLanes>(state, vectors, before + dim);
      for (int i = 0; i < Rule::kScalars; ++i) before[dim + vectors + i] = scalars[i];
    }
    if (transforms) gradient = job.transform.Apply(gradient, values, dim, sum);
    if (job.weight_decay != 0) {
#pragma omp simd
      for (int d = 0; d < dim; ++d) values[d] -= values[d] * job.weight_decay * job.learning_rate;
    }
    if constexpr (Rule::kScalars > 0) rule.Advance(scalars, SumOfSquares(gradient, dim) / dim);
    rule.Update({dim, gradient, values, state, scalars});
    if constexpr (!kGuarded) continue;

    if (job.constraint.any()) job.constraint.Apply(values, dim);
    uint16_t* const stored = job.rows.At<uint16_t>(row);
    const auto stream = [&] { return Mix64(Mix64(*job.keys.At(row)) + job.rounding_seed); };
    const bool fits =
        !half_width || RoundTo16BitsAtRandom<kDim>(job.type, values, dim, stream(), stored);
    float probe = half_width ? 0 : Probe<kLanes>(values, dim);
    if constexpr (Rule::kVectors > 0) probe += Probe<kLanes>(state, vectors);
    for (int i = 0; i < Rule::kScalars; ++i) probe += scalars[i];
    if (fits && !__builtin_isnan(probe - probe)) continue;

    if (half_width) Widen<kLanes>(job.type, stored, dim, values);
    all &= !UndoIfOverflowed(before, {{values, dim}, {state, vectors}, {scalars, Rule::kScalars}});
    if (half_width) RoundTo16Bits(job.type, values, dim, stored);
  }
  return all;
}

template <int kLanes>
struct UpdateByRule {
  template <class Rule>
  bool operator()(const Rule& rule) const {
    if (job.repeats > 1) {
      const Repeated<Rule> repeated{rule, static_cast<float>(job.repeats), job.transform.l1 != 0};
      return UpdateRows<Repeated<Rule>, 0, kLanes, true>(job, repeated);
    }
    return job.guarded ? AnyWidth<true>(rule) : AnyWidth<!kMayBeStable<Rule>>(rule);
  }

  template <bool kGuarded, class Rule>
  bool AnyWidth(const Rule& rule) const {
    switch (job.runs.dim) {
      case 8:
        return UpdateRows<Rule, 8, kLanes, kGuarded>(job, rule);
      case 16:
        return UpdateRows<Rule, 16, kLanes, kGuarded>(job, rule);
      case 32:
        return UpdateRows<Rule, 32, kLanes, kGuarded>(job, rule);
      case 64:
        return UpdateRows<Rule, 64, kLanes, kGuarded>(job, rule);
      default:
        return UpdateRows<Rule, 0, kLanes, kGuarded>(job, rule);
    }
  }
  const UpdateJob& job;
};

template <int kLanes>
bool Update(const UpdateJob& job) {
  return std::visit(UpdateByRule<kLanes>{job}, *job.optimizer);
}

}  // namespace
}  // namespace mxrec
