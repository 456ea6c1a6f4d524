// Sums each row's gradient and applies it at once. See kernels_inl.h for how it is included.
#pragma once

#include "cc/core/kernels.h"
#include "cc/core/vector_inl.h"

namespace mxrec {
namespace {

// How many rows ahead an update prefetches, and how much of each: the processor's own prefetcher
// follows a longer row. Measured on a Skylake Xeon with Adagrad at dim 64.
inline constexpr int kUpdateAhead = 8;
inline constexpr int kMostPrefetchedBytes = 1024;

// Terms are added in the order of their ids, whatever the threads do.
template <class A>
[[gnu::always_inline]] inline void SumRun(const Runs<A>& runs, int64_t r, int dim,
                                          A* __restrict sum) {
#pragma omp simd
  for (int d = 0; d < dim; ++d) sum[d] = 0;
  const uint32_t end = runs.runs[r + 1].index;
  for (uint32_t i = runs.runs[r].index; i < end; ++i) {
    const Source<A> source = runs.sources[runs.items[i].index];
    if (source.winners == nullptr) {
#pragma omp simd
      for (int d = 0; d < dim; ++d) sum[d] += source.coefficient * source.upstream[d];
    } else {
#pragma omp simd
      for (int d = 0; d < dim; ++d) {
        const A term = source.coefficient * source.upstream[d];
        sum[d] += source.winners[d] == source.position ? term : 0;
      }
    }
  }
}

template <class A>
[[gnu::always_inline]] inline void PrefetchFirstTerm(const Runs<A>& runs, int64_t r, int dim) {
  PrefetchBytes(runs.sources[runs.items[runs.runs[r].index].index].upstream,
                std::min<int64_t>(dim * sizeof(A), kMostPrefetchedBytes));
}

template <class A>
void Merge(const Runs<A>& runs, A* out) {
  for (int64_t r = 0; r < runs.count; ++r) {
    if (r + kUpdateAhead < runs.count) PrefetchFirstTerm(runs, r + kUpdateAhead, runs.dim);
    SumRun(runs, r, runs.dim, out + r * runs.dim);
  }
}

// kDim is the row width where it is fixed at compile time, else 0.
template <class Rule, int kDim>
void UpdateRows(const UpdateJob job, const Rule rule) {
  const Runs<float>& runs = job.runs;
  const int dim = kDim > 0 ? kDim : runs.dim;
  const int bytes = std::min<int>(dim * (1 + Rule::kVectors) * sizeof(float), kMostPrefetchedBytes);
  alignas(kCacheLine) float gradient[kDim > 0 ? kDim : kMaxTableDim];

  for (int64_t r = -kUpdateAhead; r < runs.count; ++r) {
    if (r + kUpdateAhead < runs.count) {
      const Row ahead = runs.runs[r + kUpdateAhead].row;
      PrefetchBytes(job.rows.At<float>(ahead), bytes);
      if constexpr (Rule::kScalars > 0) Prefetch(job.scalars.At<float>(ahead));
      PrefetchFirstTerm(runs, r + kUpdateAhead, dim);
    }
    if (r < 0) continue;

    SumRun(runs, r, dim, gradient);
    const Row row = runs.runs[r].row;
    float* const values = job.rows.At<float>(row);
    if (job.weight_decay != 0) {
#pragma omp simd
      for (int d = 0; d < dim; ++d) values[d] -= values[d] * job.weight_decay * job.learning_rate;
    }
    float* const scalars = Rule::kScalars > 0 ? job.scalars.At<float>(row) : nullptr;
    rule.Update({dim, gradient, values, values + dim, scalars});
  }
}

struct UpdateAnyWidth {
  template <class Rule>
  void operator()(const Rule& rule) const {
    switch (job.runs.dim) {
      case 8:
        return UpdateRows<Rule, 8>(job, rule);
      case 16:
        return UpdateRows<Rule, 16>(job, rule);
      case 32:
        return UpdateRows<Rule, 32>(job, rule);
      case 64:
        return UpdateRows<Rule, 64>(job, rule);
      default:
        return UpdateRows<Rule, 0>(job, rule);
    }
  }
  const UpdateJob& job;
};

void Update(const UpdateJob& job) { std::visit(UpdateAnyWidth{job}, *job.optimizer); }

}  // namespace
}  // namespace mxrec
