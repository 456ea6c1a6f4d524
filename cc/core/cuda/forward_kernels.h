// The kernels of the forward pass and of its side outputs. kernels.h says what a kernel is.
#pragma once

#include <algorithm>

#include "cc/core/bags/bag_rules.h"
#include "cc/core/cuda/pack.h"

namespace mxrec::gpu {

// How many rows a thread asks for before it uses the first. At 16 bytes each, a thousand resident
// threads keep 64 KB in flight a multiprocessor: several times an H100's bandwidth times latency.
// Reasoned, not measured.
inline constexpr int kInFlight = 4;

// Turns indices into rows. No other kernel sees an index.
template <class Index>
struct ResolveIndices {
  const Index* indices;
  int64_t ids;
  int64_t row_count;
  int64_t padding;
  Row* rows;
  int32_t* outside;  // set to 1 by any bad index

  int64_t threads() const { return ids; }
  MXREC_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t index = indices[i];
    if (IsOutside(index, row_count)) *outside = 1;
    rows[i] = index == padding ? kLeftOut : static_cast<Row>(index);
  }
};

struct FindDivisors {
  Reduction<float> reduction;
  const Row* rows;  // null if no id is left out
  float* divisors;

  int64_t threads() const { return reduction.bags.count(); }
  MXREC_HOST_DEVICE void operator()(int64_t bag) const {
    divisors[bag] = reduction.Divisor(bag, rows ? rows + reduction.bags.Start(bag) : nullptr);
  }
};

template <class T>
struct PoolArrays {
  const T* matrix;
  int dim;
  Bags bags;
  const Row* rows;        // each kLeftOut or a row of the matrix
  const float* weights;   // or null
  const float* divisors;  // or null
  float* out;
  int32_t* winners;  // or null
};

// Gathers and reduces. A thread holds one pack of one bag's result, and takes the bag's rows in
// order, so it gives the same bits as the CPU.
template <class T, int kLanes, bool kMax>
struct PoolRows : PoolArrays<T> {
  int64_t threads() const { return Cell<kLanes>::Count(this->bags.count(), this->dim); }

  MXREC_HOST_DEVICE void operator()(int64_t thread) const {
    const auto [bag, column] = Cell<kLanes>(thread, this->dim);
    const float divisor = this->divisors != nullptr ? this->divisors[bag] : 1;
    const int32_t end = this->bags.Start(bag + 1);
    int32_t i = this->bags.Start(bag);
    State state;
    for (; end - i >= kInFlight; i += kInFlight) Take<kInFlight>(i, column, state);
    for (; i < end; ++i) Take<1>(i, column, state);

    if (state.empty || divisor == 0) {
      state.result = Floats::Of(0);
    } else if (divisor != 1) {
      MXREC_UNROLL for (int l = 0; l < kLanes; ++l) state.result[l] /= divisor;
    }
    state.result.To(this->out + bag * this->dim + column);
    if (kMax && this->winners != nullptr) state.winner.To(this->winners + bag * this->dim + column);
  }

 private:
  using Floats = Pack<float, kLanes>;
  struct State {
    // -0 is the one start that leaves every value, -0 included, as it is.
    Floats result = Floats::Of(-0.0f);
    Pack<int32_t, kLanes> winner = Pack<int32_t, kLanes>::Of(-1);
    bool empty = true;
  };

  // Padding reads row 0 and drops it, as a branch would make each load wait for the one before.
  template <int kRows>
  MXREC_HOST_DEVICE void Take(int32_t first, int column, State& state) const {
    Pack<T, kLanes> values[kRows];
    float weights[kRows];
    bool kept[kRows];
    MXREC_UNROLL for (int j = 0; j < kRows; ++j) {
      const Row row = this->rows[first + j];
      kept[j] = row != kLeftOut;
      values[j] =
          Pack<T, kLanes>::From(this->matrix + (kept[j] ? row : 0) * int64_t{this->dim} + column);
      weights[j] = !kMax && this->weights != nullptr ? this->weights[first + j] : 1;
    }
    MXREC_UNROLL for (int j = 0; j < kRows; ++j) {
      MXREC_UNROLL for (int l = 0; l < kLanes; ++l) {
        const float x = Widen(values[j][l]), so_far = state.result[l];
        if constexpr (kMax) {
          const bool wins = kept[j] & (state.empty | Beats(x, so_far));
          state.result[l] = wins ? x : so_far;
          state.winner[l] = wins ? first + j : state.winner[l];
        } else {
          state.result[l] = kept[j] ? so_far + x * weights[j] : so_far;
        }
      }
      state.empty &= !kept[j];
    }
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

  int64_t threads() const { return std::max({bags.ids(), bags.count(), winner_count}); }
  MXREC_HOST_DEVICE void operator()(int64_t i) const {
    if (i < bags.ids()) bag_of_id[i] = bags.BagOf(i);
    if (i < bags.count()) {
      bag_sizes[i] = CountKept(rows + bags.Start(i), bags.Start(i + 1) - bags.Start(i));
    }
    if (i < winner_count) winning_rows[i] = WinningRow(rows, bags.ids(), winners[i]);
  }
};

}  // namespace mxrec::gpu
