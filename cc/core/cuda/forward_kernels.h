// The kernels of the forward pass and of its side outputs. kernels.h says what a kernel is.
//
// The pooling kernels read through a *source*, which knows where each id's values are:
//   Element           their type
//   Fetch(i, column)  asks for a pack of the id at position i. Its `kept` is false for padding
//   Values(...)       gives that pack as floats
// A fetch has no branch, which would make it wait for the one before.
#pragma once

#include <algorithm>

#include "cc/core/bags/bag_rules.h"
#include "cc/core/cuda/pack.h"

namespace mxrec::gpu {

// Turns indices into rows. No other kernel sees an index, and a bad one is taken for padding.
template <class Index>
struct ResolveIndices {
  const Index* indices;
  int64_t ids;
  int64_t row_count;
  int64_t padding;
  Row* rows;
  int32_t* outside;  // set to 1 by any bad index

  int64_t count() const { return ids; }
  MXREC_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t index = indices[i];
    const bool bad = IsOutside(index, row_count);
    if (bad) *outside = 1;
    rows[i] = bad || index == padding ? kLeftOut : static_cast<Row>(index);
  }
};

// The source of a matrix that has at least one row.
template <class T>
struct MatrixSource {
  using Element = T;
  template <int kLanes>
  struct Fetched {
    Pack<T, kLanes> pack;
    bool kept;
  };

  template <int kLanes>
  MXREC_HOST_DEVICE Fetched<kLanes> Fetch(int64_t i, int column) const {
    const Row row = rows[i];
    const bool kept = row != kLeftOut;
    return {Pack<T, kLanes>::From(matrix + (kept ? row : 0) * int64_t{dim} + column), kept};
  }
  template <int kLanes>
  MXREC_HOST_DEVICE Floats<kLanes> Values(const Fetched<kLanes>& fetched, int64_t, int) const {
    Floats<kLanes> values;
    MXREC_UNROLL for (int l = 0; l < kLanes; ++l) values[l] = Widen(fetched.pack[l]);
    return values;
  }
  bool HoldsFullPacks() const { return gpu::HoldsFullPacks<T>(dim, matrix); }

  const T* matrix;
  int dim;
  const Row* rows;
};

// Where a call has a long bag, every bag is cut into *pieces*, which are reduced side by side and
// then joined. A bag that is not long is one piece. See long_sums.h.
struct Pieces {
  Bags bags;                        // each is a piece
  const int32_t* firsts = nullptr;  // each bag's first piece, and then their number; or null
};

// Reduction::Total of each piece.
struct FindTotals {
  Reduction<float> of_pieces;
  const Row* rows;
  double* totals;

  int64_t count() const { return of_pieces.bags.count(); }
  MXREC_HOST_DEVICE void operator()(int64_t piece) const {
    totals[piece] = of_pieces.Total(piece, rows ? rows + of_pieces.bags.Start(piece) : nullptr);
  }
};

struct FindDivisors {
  Reduction<float> reduction;
  const Row* rows;        // null if no id is left out
  const int32_t* firsts;  // with `totals`, if the bags are in pieces
  const double* totals;
  float* divisors;

  int64_t count() const { return reduction.bags.count(); }
  MXREC_HOST_DEVICE void operator()(int64_t bag) const {
    if (firsts == nullptr) {
      divisors[bag] = reduction.Divisor(bag, rows ? rows + reduction.bags.Start(bag) : nullptr);
      return;
    }
    double total = 0;
    for (int32_t piece = firsts[bag], end = firsts[bag + 1]; piece < end; ++piece) {
      total += totals[piece];
    }
    divisors[bag] = reduction.DivisorOf(total);
  }
};

// Where a reduction's results go.
struct Pooled {
  int dim;
  const float* divisors;  // or null
  float* out;
  int64_t stride;    // from one row of `out` to the next
  int32_t* winners;  // or null
};

// Gathers and reduces. A thread holds one pack of one bag's result, and takes the bag's rows in
// order, so it gives the same bits as the CPU.
template <class Source, int kLanes, bool kMax>
struct PoolRows {
  Source source;
  Bags bags;
  const float* weights;  // or null
  Pooled to;

  int64_t count() const { return Cell<kLanes>::Count(bags.count(), to.dim); }

  MXREC_HOST_DEVICE void operator()(int64_t thread) const {
    const auto [bag, column] = Cell<kLanes>(thread, to.dim);
    const float divisor = to.divisors != nullptr ? to.divisors[bag] : 1;
    const int32_t end = bags.Start(bag + 1);
    int32_t i = bags.Start(bag);
    State state;
    for (; end - i >= kInFlight; i += kInFlight) Take<kInFlight>(i, column, state);
    for (; i < end; ++i) Take<1>(i, column, state);

    if (state.empty || divisor == 0) {
      state.result = Floats<kLanes>::Of(0);
    } else if (divisor != 1) {
      MXREC_UNROLL for (int l = 0; l < kLanes; ++l) state.result[l] /= divisor;
    }
    state.result.To(to.out + bag * to.stride + column);
    if (kMax && to.winners != nullptr) state.winner.To(to.winners + bag * to.dim + column);
  }

 private:
  struct State {
    // -0 is the one start that leaves every value, -0 included, as it is.
    Floats<kLanes> result = Floats<kLanes>::Of(-0.0f);
    Pack<int32_t, kLanes> winner = Pack<int32_t, kLanes>::Of(-1);
    bool empty = true;
  };

  template <int kRows>
  MXREC_HOST_DEVICE void Take(int32_t first, int column, State& state) const {
    typename Source::template Fetched<kLanes> fetched[kRows];
    float factors[kRows];
    MXREC_UNROLL for (int j = 0; j < kRows; ++j) {
      fetched[j] = source.template Fetch<kLanes>(first + j, column);
      factors[j] = !kMax && weights != nullptr ? weights[first + j] : 1;
    }
    MXREC_UNROLL for (int j = 0; j < kRows; ++j) {
      const Floats<kLanes> values = source.Values(fetched[j], first + j, column);
      const bool kept = fetched[j].kept;
      MXREC_UNROLL for (int l = 0; l < kLanes; ++l) {
        const float x = values[l], so_far = state.result[l];
        if constexpr (kMax) {
          const bool wins = kept & (state.empty | Beats(x, so_far));
          state.result[l] = wins ? x : so_far;
          state.winner[l] = wins ? first + j : state.winner[l];
        } else {
          state.result[l] = kept ? so_far + x * factors[j] : so_far;
        }
      }
      state.empty &= !kept;
    }
  }
};

// Copies each id's values, or zeros for padding. A thread takes one pack of several ids.
template <class Source, int kLanes>
struct GatherRows {
  Source source;
  int64_t ids;
  Pooled to;

  int64_t count() const { return Cell<kLanes>::Count((ids + kInFlight - 1) / kInFlight, to.dim); }

  MXREC_HOST_DEVICE void operator()(int64_t thread) const {
    const auto [group, column] = Cell<kLanes>(thread, to.dim);
    const int64_t first = group * kInFlight;
    typename Source::template Fetched<kLanes> fetched[kInFlight];
    MXREC_UNROLL for (int j = 0; j < kInFlight; ++j) {
      fetched[j] = source.template Fetch<kLanes>(first + j < ids ? first + j : first, column);
    }
    MXREC_UNROLL for (int j = 0; j < kInFlight; ++j) {
      if (first + j >= ids) return;
      const Floats<kLanes> values = source.Values(fetched[j], first + j, column);
      (fetched[j].kept ? values : Floats<kLanes>::Of(0))
          .To(to.out + (first + j) * to.stride + column);
    }
  }
};

// A thread takes one column of all pieces of one bag, in order.
struct JoinPieces {
  int64_t bags;
  const int32_t* firsts;
  const float* values;     // [pieces, dim]
  const int32_t* winners;  // the same under Mode::kMax, else null
  Pooled to;

  int64_t count() const { return Cell<1>::Count(bags, to.dim); }

  MXREC_HOST_DEVICE void operator()(int64_t thread) const {
    const auto [bag, column] = Cell<1>(thread, to.dim);
    const int64_t dim = to.dim, begin = firsts[bag] * dim + column, end = firsts[bag + 1] * dim;
    float& out = to.out[bag * to.stride + column];
    if (winners == nullptr) {
      double total = -0.0;
      MXREC_UNROLL_BY(16) for (int64_t at = begin; at < end; at += dim) total += values[at];
      const double divisor = to.divisors != nullptr ? to.divisors[bag] : 1;
      out = divisor == 0 ? 0 : total / divisor;
      return;
    }
    float best = 0;
    int32_t winner = -1;
    MXREC_UNROLL_BY(8) for (int64_t at = begin; at < end; at += dim) {
      const float x = values[at];
      const int32_t position = winners[at];
      const bool wins = (position >= 0) & ((winner < 0) | Beats(x, best));
      best = wins ? x : best;
      winner = wins ? position : winner;
    }
    out = best;
    if (to.winners != nullptr) to.winners[bag * dim + column] = winner;
  }
};

// The side outputs. Thread i writes entry i of each array that has one.
struct Describe {
  Bags bags;
  const Row* rows;
  const int32_t* winners;
  int64_t winner_count;
  int64_t* bag_of_id;
  int64_t* bag_sizes;
  int64_t* winning_rows;

  int64_t count() const { return std::max({bags.ids(), bags.count(), winner_count}); }
  MXREC_HOST_DEVICE void operator()(int64_t i) const {
    if (i < bags.ids()) bag_of_id[i] = bags.BagOf(i);
    if (i < bags.count()) {
      bag_sizes[i] = CountKept(rows + bags.Start(i), bags.Start(i + 1) - bags.Start(i));
    }
    if (i < winner_count) winning_rows[i] = WinningRow(rows, bags.ids(), winners[i]);
  }
};

}  // namespace mxrec::gpu
