// Gather and reduce in one pass. See kernels_inl.h for how it is included.
#pragma once

#include "cc/core/kernels/kernels.h"
#include "cc/core/kernels/row_prefetch_inl.h"
#include "cc/core/kernels/vector_inl.h"

namespace mxrec {
namespace {

enum class Reduce { kSum, kMax, kMaxWithWinners };

// Holds kCount vectors of a bag's result in registers while its rows stream past; wider rows take
// more passes. Needs dim >= kLanes: a vector that would pass the row's end is moved back to end
// with it, and recomputes a few columns, which spares masks and a scalar tail.
template <class T, Reduce kReduce, int kLanes, int kCount>
void PoolBags(const PoolJob<T>& job) {
  using A = Accumulator<T>;
  using V = Vector<A, kLanes>;
  using Lane = std::conditional_t<sizeof(A) == 4, int32_t, int64_t>;
  using Positions = Vector<Lane, kLanes>;
  constexpr int kPerLine = std::max<int>(1, kCacheLine / (kLanes * sizeof(T)));
  const T* const* const rows = job.rows;
  const A* const weights = job.weights;
  const int64_t dim = job.dim, distance = PoolAhead(dim * sizeof(T), kRowCache);

  for (int32_t bag = 0; bag < job.bags; ++bag) {
    const int32_t begin = job.splits[bag], end = job.splits[bag + 1];
    const A divisor = job.divisors != nullptr ? job.divisors[bag] : 1;
    A* const out = job.out + bag * job.stride;
    if (begin == end || divisor == 0) {
      std::memset(out, 0, dim * sizeof(A));
      if (kReduce == Reduce::kMaxWithWinners) std::fill_n(job.winners + bag * dim, dim, -1);
      continue;
    }
    for (int64_t column = 0; column < dim; column += kLanes * kCount) {
      int64_t at[kCount];
      V result[kCount];
      Positions winner[kCount];
      for (int j = 0; j < kCount; ++j) {
        at[j] = std::min<int64_t>(column + j * kLanes, dim - kLanes);
        // -0 is the one start that leaves every value, -0 included, as it is.
        result[j] = kReduce == Reduce::kSum ? -V{} : V{} - std::numeric_limits<A>::infinity();
        winner[j] = Positions{} + begin;
      }
      for (int64_t i = begin; i < end; ++i) {
        const T* const ahead = rows[i + distance];
        for (int j = 0; j < kCount; j += kPerLine) PrefetchLine<kRowCache>(ahead + at[j]);
        PrefetchLine<kRowCache>(ahead + at[kCount - 1] + kLanes - 1);

        const T* const row = rows[i];
        const A weight = kReduce == Reduce::kSum && weights != nullptr ? weights[i] : 1;
        for (int j = 0; j < kCount; ++j) {
          const V x = Load<kLanes>(row + at[j]);
          if constexpr (kReduce == Reduce::kSum) {
            result[j] += x * weight;
          } else {
            // A NaN beats any number, and nothing beats a NaN.
            const V best = result[j];
            const V challenger = x <= best ? best : x;
            result[j] = best == best ? challenger : best;
            if constexpr (kReduce == Reduce::kMaxWithWinners) {
              const Positions position = x <= best ? winner[j] : Positions{} + static_cast<Lane>(i);
              winner[j] = best == best ? position : winner[j];
            }
          }
        }
      }
      for (int j = 0; j < kCount; ++j) {
        Store(out + at[j], divisor == 1 ? result[j] : result[j] / divisor);
        if constexpr (kReduce == Reduce::kMaxWithWinners) {
          Store(job.winners + bag * dim + at[j],
                __builtin_convertvector(winner[j], Vector<int32_t, kLanes>));
        }
      }
    }
  }
}

// The common case, in half the instructions: no doubles, no weights, and rows of whole passes.
// Fewer instructions a row keep more rows' cache misses in flight. Returns false if it met a NaN in
// a maximum, whose rule it leaves to PoolBags.
template <Reduce kReduce, int kLanes, int kCount, class T>
bool PoolPlainBags(const PoolJob<T>& job) {
  using V = Vector<float, kLanes>;
  constexpr int kPass = kLanes * kCount, kPerLine = kCacheLine / sizeof(T);
  const T* const* const rows = job.rows;
  // While 16-bit rows are being widened, few prefetches can be in flight, and one that misses the
  // TLB stalls all that follows it. So the first line of each such row is prefetched a bag at a
  // time, and its other lines later.
  constexpr bool kHalfWidth = sizeof(T) < sizeof(float);
  const int distance = PoolAhead(job.dim * sizeof(T), kRowCache);
  const T* const* const ahead = rows + (kHalfWidth ? distance / 2 : distance);
  V probe{};  // a sum of everything, which any NaN spoils
  for (int32_t bag = 0; bag < job.bags; ++bag) {
    const int64_t begin = job.splits[bag], end = job.splits[bag + 1];
    const float divisor = job.divisors != nullptr ? job.divisors[bag] : 1;
    for (int64_t i = begin; kHalfWidth && i < std::min(end, begin + distance); ++i) {
      PrefetchLine<kRowCache>(rows[i + distance]);
    }
    for (int64_t column = 0; column < job.dim; column += kPass) {
      V result[kCount];
      const float start = kReduce == Reduce::kSum ? -0.0f : -std::numeric_limits<float>::infinity();
      for (int j = 0; j < kCount; ++j) result[j] = begin == end ? V{} : start - V{};
      for (int64_t i = begin; i < end; ++i) {
        for (int j = 0; j < kPass; j += kPerLine) PrefetchLine<kRowCache>(ahead[i] + column + j);
        V total = -V{};
        for (int j = 0; j < kCount; ++j) {
          const V x = Load<kLanes>(rows[i] + column + j * kLanes);
          result[j] = kReduce == Reduce::kSum ? result[j] + x : x > result[j] ? x : result[j];
          if (kReduce == Reduce::kMax) total += x;
        }
        if (kReduce == Reduce::kMax) probe += total;
      }
      float* const out = job.out + bag * job.stride + column;
      if (job.stride != job.dim && bag + kStridedAhead < job.bags)
        PrefetchLine(out + kStridedAhead * job.stride);
      if (divisor != 1 && begin < end) {
        for (int j = 0; j < kCount; ++j) result[j] /= divisor;
      }
      for (int j = 0; j < kCount; ++j) Store(out + j * kLanes, result[j]);
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    if (probe[lane] != probe[lane]) return false;
  }
  return true;
}

template <Reduce kReduce, int kLanes, int kCount = 8, class T>
bool PoolIfPlain(const PoolJob<T>& job) {
  if (job.dim == kLanes * kCount || (kCount >= 4 && job.dim % (kLanes * kCount) == 0)) {
    return PoolPlainBags<kReduce, kLanes, kCount>(job);
  }
  if constexpr (kCount > 1) return PoolIfPlain<kReduce, kLanes, kCount / 2>(job);
  return false;
}

// Pools rows that have fewer columns than the widest vector has lanes.
template <class T, Reduce kReduce, int kLanes>
void PoolSmallDim(const PoolJob<T>& job) {
  if constexpr (kLanes <= 2) {
    PoolBags<T, kReduce, 1, 3>(job);
  } else if (job.dim >= kLanes) {
    PoolBags<T, kReduce, kLanes, 2>(job);
  } else {
    PoolSmallDim<T, kReduce, kLanes / 2>(job);
  }
}

template <class T, Reduce kReduce, int kLanes>
void PoolAnyWidth(const PoolJob<T>& job) {
  if (job.dim < kLanes) return PoolSmallDim<T, kReduce, kLanes / 2>(job);
  if (job.dim == kLanes) return PoolBags<T, kReduce, kLanes, 1>(job);
  if (job.dim <= 2 * kLanes) return PoolBags<T, kReduce, kLanes, 2>(job);
  if (job.dim <= 4 * kLanes) return PoolBags<T, kReduce, kLanes, 4>(job);
  // The winners double the registers needed.
  PoolBags<T, kReduce, kLanes, kReduce == Reduce::kMaxWithWinners ? 4 : 8>(job);
}

// kDim is the row width where it is fixed at compile time, else 0.
template <int kDim, int kLanes, class T>
void GatherRows(const T* const* rows, int32_t count, int32_t any_dim, float* out, int64_t stride) {
  const int64_t dim = kDim > 0 ? kDim : any_dim;
  const int bytes = std::min<int64_t>(dim * sizeof(float), kMostPrefetchedBytes);
  const int row_bytes = std::min<int64_t>(dim * sizeof(T), kMostPrefetchedBytes);
  const T* const* const ahead = rows + PoolAhead(row_bytes, kRowCache);
  for (int64_t i = 0; i < count; ++i) {
    PrefetchBytes<kRowCache>(ahead[i], row_bytes);
    PrefetchBytes(out + std::min<int64_t>(i + kStridedAhead, count - 1) * stride, bytes);
    if constexpr (std::is_same_v<T, float> && kDim < 64) {
      std::memcpy(out + i * stride, rows[i], dim * sizeof(float));
    } else {
      CopyRow<kLanes>(rows[i], dim, out + i * stride);
    }
  }
}

template <class T, int kLanes>
void Gather(const T* const* rows, int32_t count, int32_t dim, float* out, int64_t stride) {
  switch (dim) {
    case 1:
      return GatherRows<1, kLanes>(rows, count, dim, out, stride);
    case 8:
      return GatherRows<8, kLanes>(rows, count, dim, out, stride);
    case 16:
      return GatherRows<16, kLanes>(rows, count, dim, out, stride);
    case 32:
      return GatherRows<32, kLanes>(rows, count, dim, out, stride);
    case 64:
      return GatherRows<64, kLanes>(rows, count, dim, out, stride);
    default:
      return GatherRows<0, kLanes>(rows, count, dim, out, stride);
  }
}

template <class T, int kVectorBytes>
void Pool(const PoolJob<T>& job) {
  constexpr int kLanes = kVectorBytes / sizeof(Accumulator<T>);
  if constexpr (!std::is_same_v<T, double>) {
    if (job.weights == nullptr && job.winners == nullptr &&
        (job.max ? PoolIfPlain<Reduce::kMax, kLanes>(job)
                 : PoolIfPlain<Reduce::kSum, kLanes>(job))) {
      return;
    }
  }
  if (!job.max) return PoolAnyWidth<T, Reduce::kSum, kLanes>(job);
  if (job.winners == nullptr) return PoolAnyWidth<T, Reduce::kMax, kLanes>(job);
  PoolAnyWidth<T, Reduce::kMaxWithWinners, kLanes>(job);
}

}  // namespace
}  // namespace mxrec
