// Applies each row's gradient. See kernels_inl.h for how it is included.
#pragma once

#include "cc/core/kernels/kernels.h"
#include "cc/core/kernels/overflow_inl.h"
#include "cc/core/kernels/repeat_inl.h"
#include "cc/core/kernels/rounding_inl.h"
#include "cc/core/kernels/row_prefetch_inl.h"
#include "cc/core/kernels/sums_inl.h"
#include "cc/core/kernels/vector_inl.h"

namespace mxrec {
namespace {

// Whether an update only keeps one long line of prefetches in flight. That is 10% faster on an Ice
// Lake Xeon, and 15% slower on a Zen 5 EPYC, than also asking for many rows' pages at once.
[[gnu::always_inline]] inline bool KeepsLongLine() {
  return kRowCache == Cache::kSecondLevel && kIsIntel;
}

// How many rows ahead an update prefetches. With Adagrad at dim 64, the long line is flat from 31
// to 96, and the other from half to twice its length on Zen 3 and Zen 5 EPYCs.
inline constexpr int kMostRowsAhead = 40;
[[gnu::always_inline]] inline int RowsAhead(int row_bytes) {
  if (KeepsLongLine()) return kMostRowsAhead;
  const int rows = std::clamp<int>(kBytesAhead / 2 / row_bytes, 8, 16);
  return kRowCache == Cache::kFirstLevel ? rows : 2 * rows;
}
inline constexpr int kRowsAheadAgain = 3;
inline constexpr int kPagesAhead = 32;

// Writes the gradient of the job's row r.
template <int kDim>
[[gnu::always_inline]] inline const float* GradientOf(const Terms& terms, int64_t r, float* sum) {
  const int dim = kDim > 0 ? kDim : terms.dim;
  PrefetchBytes(terms.UpstreamOf(std::min(r + kTermsAhead, terms.count - 1)),
                std::min<int>(dim * sizeof(float), kMostPrefetchedBytes));
  const Source<float> term = terms[r];
  AddTerm<true>(Source<float>{term.upstream, nullptr, term.coefficient, 0}, dim, sum);
  return sum;
}

template <int kDim, int kLanes>
void AddSquaresOfRows(const UpdateJob job, ExactSum& total) {
  const Terms& terms = job.gradients;
  const int dim = kDim > 0 ? kDim : terms.dim;
  const int bytes = std::min<int>(FloatsOf(job.type, dim) * sizeof(float), kMostPrefetchedBytes);
  const int distance = RowsAhead(bytes);
  alignas(kCacheLine) float sum[kDim > 0 ? kDim : kMaxTableDim], wide[std::size(sum)];
  for (int64_t r = 0; r < terms.count; ++r) {
    const float* gradient = GradientOf<kDim>(terms, r, sum);
    if (job.transform.penalizes()) {
      const Row ahead = terms.targets[std::min(r + distance, terms.count - 1)];
      PrefetchBytes<kRowCache>(job.rows.At<float>(ahead), bytes);
      const Row row = terms.targets[r];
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
  switch (job.gradients.dim) {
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
  const Terms& terms = job.gradients;
  const int dim = kDim > 0 ? kDim : terms.dim;
  if (dim < 1) __builtin_unreachable();
  const bool half_width = kGuarded && job.type != RowType::kFloat32;
  const int value_floats = half_width ? FloatsOf(job.type, dim) : dim,
            vectors = dim * Rule::kVectors;
  const int bytes = std::min<int>((value_floats + vectors) * sizeof(float), kMostPrefetchedBytes);
  const int distance = RowsAhead(bytes);
  alignas(kCacheLine) float sum[kDim > 0 ? kDim : kMaxTableDim];
  alignas(kCacheLine) float wide[kGuarded ? std::size(sum) : 1];
  alignas(kCacheLine) float before[std::size(sum) * (1 + Rule::kVectors) + Rule::kScalars];
  const bool transforms = job.transform.any(), asks_for_pages = !KeepsLongLine();
  bool all = true;

  for (int64_t r = -kMostRowsAhead; r < terms.count; ++r) {
    // A prefetch that misses the TLB holds up all that follows it, so many rows take theirs at
    // once.
    if (asks_for_pages && r % kPagesAhead == 0) {
      const int64_t end = std::min(r + 2 * kPagesAhead, terms.count);
      for (int64_t far = r + kPagesAhead; far < end; ++far)
        PrefetchLine<kRowCache>(job.rows.At<float>(terms.targets[far]));
    }
    if (r + distance >= 0 && r + distance < terms.count) {
      const Row ahead = terms.targets[r + distance];
      PrefetchBytes<kRowCache>(job.rows.At<float>(ahead), bytes);
      if constexpr (Rule::kScalars > 0) PrefetchLine(job.scalars.At<float>(ahead));
      if (half_width) PrefetchLine(job.keys.At(ahead));
    }
    if (r < 0) continue;

    // A first level with no room for another miss drops a prefetch, and the second is too far
    // for the many lines of a wide row. So that is asked for again.
    if (bytes > 2 * kCacheLine && r + kRowsAheadAgain < terms.count) {
      PrefetchBytes(job.rows.At<float>(terms.targets[r + kRowsAheadAgain]), bytes);
    }

    const float* gradient = GradientOf<kDim>(terms, r, sum);
    const Row row = terms.targets[r];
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
    switch (job.gradients.dim) {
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
