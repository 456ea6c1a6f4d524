// Estimates of dot products, for a search. See kernels_inl.h for how it is included.
#pragma once

#include "cc/core/kernels/kernels.h"
#include "cc/core/kernels/vector_inl.h"

namespace mxrec {
namespace {

template <class V>
[[gnu::always_inline]] inline V MultiplyAdd(V a, V b, V sum) {
#ifdef MXREC_TARGET
  if constexpr (sizeof(V) == 64) return _mm512_fmadd_ps(a, b, sum);
  if constexpr (sizeof(V) == 32) return _mm256_fmadd_ps(a, b, sum);
#endif
  return a * b + sum;
}

template <int kLanes>
[[gnu::always_inline]] inline Vector<float, kLanes / 2> AddHalves(Vector<float, kLanes> whole) {
  using Half = Vector<float, kLanes / 2>;
  const char* const bytes = reinterpret_cast<const char*>(&whole);
  return LoadAs<Half>(bytes) + LoadAs<Half>(bytes + sizeof(Half));
}

// Goes on from column `d` with ever narrower vectors, until one lane has each sum.
template <int kLanes>
[[gnu::always_inline]] inline void FinishRow(const float* row, const float* query, int d, int dim,
                                             Vector<float, kLanes> dot,
                                             Vector<float, kLanes> square, float& dot_out,
                                             float& square_out) {
  for (; d + kLanes <= dim; d += kLanes) {
    const auto values = Load<kLanes>(row + d);
    dot += values * Load<kLanes>(query + d);
    square += values * values;
  }
  if constexpr (kLanes == 1) {
    dot_out = dot[0];
    square_out = square[0];
  } else {
    FinishRow<kLanes / 2>(row, query, d, dim, AddHalves<kLanes>(dot), AddHalves<kLanes>(square),
                          dot_out, square_out);
  }
}

template <int kLanes>
void DotOne(const float* const* rows, int count, int dim, const float* query, float* dots,
            float* squares) {
  const int64_t bytes = std::min<int64_t>(dim * sizeof(float), kMostPrefetchedBytes);
  const Vector<float, kLanes> zeros = {};
  for (int i = 0; i < count; ++i) {
    PrefetchBytes(rows[i + kDotAhead], bytes);
    FinishRow<kLanes>(rows[i], query, 0, dim, zeros, zeros, dots[i], squares[i]);
  }
}

// The queries from `first` on lie in the lanes of kVectors vectors. All sums stay in registers.
template <int kLanes, int kVectors>
void DotColumns(const DotJob& job, int first) {
  using V = Vector<float, kLanes>;
  V largest[kVectors];
  for (V& each : largest) each = V{} - std::numeric_limits<float>::infinity();
  for (int i = 0; i < job.count; i += kDotRowsAtOnce) {
    V sums[kDotRowsAtOnce][kVectors] = {};
    const float* column = job.panel + first;
    for (int d = 0; d < job.dim; ++d, column += kDotQueries) {
#pragma GCC unroll 8
      for (int r = 0; r < kDotRowsAtOnce; ++r) {
        const V value = job.rows[i + r][d] - V{};
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          sums[r][v] = MultiplyAdd(value, Load<kLanes>(column + v * kLanes), sums[r][v]);
        }
      }
    }
#pragma GCC unroll 8
    for (int r = 0; r < kDotRowsAtOnce; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const V dots = sums[r][v] * job.factors[i + r];
        Store(job.dots + (i + r) * kDotQueries + first + v * kLanes, dots);
        largest[v] = dots > largest[v] ? dots : largest[v];
      }
    }
  }
  for (int v = 0; v < kVectors; ++v) Store(job.largest + first + v * kLanes, largest[v]);
}

template <int kLanes>
void DotPanel(const DotJob& job) {
  int first = 0;
  if constexpr (kLanes == 16) {  // AVX-512 has twice the registers.
    if (job.queries > 3 * kLanes) return DotColumns<kLanes, 4>(job, 0);
  }
  for (; job.queries - first > kLanes; first += 2 * kLanes) DotColumns<kLanes, 2>(job, first);
  if (first < job.queries) DotColumns<kLanes, 1>(job, first);
}

}  // namespace
}  // namespace mxrec
