// The kernels of the matrix's gradient, in the order that they run. kernels.h says what a kernel
// is.
//
// Each id gives its row one term. A stable sort brings a row's terms together into a run. The
// sorted list is then cut into tiles of equal length, whatever the runs, so a hot row is summed by
// as many threads as cold rows are. A run's first tile writes the row's gradient, each later one a
// carry, and a tree of fixed shape adds the carries in. So the order of every sum depends on the
// input alone.
#pragma once

#include "cc/core/bags/bag_rules.h"
#include "cc/core/cuda/forward_kernels.h"

namespace mxrec::gpu {

// Reasoned, not measured: carries add at most 1/64 to the rows written, and 2,000,000 terms make
// several times more tiles than an H100 holds warps.
inline constexpr int kTile = 64;
// How many carries one thread adds up in a pass.
inline constexpr int kFanIn = 32;

inline int64_t Tiles(int64_t terms) { return (terms + kTile - 1) / kTile; }

struct alignas(8) Term {
  int32_t bag;
  int32_t position;
};

// What the host must know to go on. It starts as zeros.
struct Census {
  int32_t stray;  // whether a row is outside the matrix
  int32_t runs;
  int32_t terms;  // without padding
};

// Padding takes the key `row_count`, which sorts last and needs fewer bits than kLeftOut.
struct ListTerms {
  Reduction<float> reduction;
  const Row* rows;
  Row row_count;
  const float* divisors;  // or null
  Row* keys;
  Term* terms;
  float* shares;  // null if all are 1
  Census* census;

  int64_t threads() const { return reduction.bags.ids(); }
  MXREC_HOST_DEVICE void operator()(int64_t i) const {
    const Row row = rows[i];
    const int64_t bag = reduction.bags.BagOf(i);
    if (row >= row_count && row != kLeftOut) census->stray = 1;
    keys[i] = row < row_count ? row : row_count;
    terms[i] = {static_cast<int32_t>(bag), static_cast<int32_t>(i)};
    if (shares != nullptr) shares[i] = ShareOf(reduction, i, divisors ? divisors[bag] : 1.0f);
  }
};

// The running sum of these marks is the number of each term's run.
struct MarkRuns {
  const Row* keys;
  int64_t ids;
  int32_t* marks;

  int64_t threads() const { return ids; }
  MXREC_HOST_DEVICE void operator()(int64_t i) const { marks[i] = i > 0 && keys[i] != keys[i - 1]; }
};

// Run r covers the terms from starts[r] up to starts[r + 1].
struct FindRuns {
  const Row* keys;
  const int32_t* run_of_term;
  int64_t ids;
  Row row_count;
  int32_t* starts;
  Census* census;

  int64_t threads() const { return ids; }
  MXREC_HOST_DEVICE void operator()(int64_t i) const {
    if (keys[i] == row_count) return;
    const int32_t run = run_of_term[i];
    if (i == 0 || keys[i - 1] != keys[i]) starts[run] = i;
    if (i + 1 < ids && keys[i + 1] != row_count) return;
    starts[run + 1] = i + 1;
    census->runs = run + 1;
    census->terms = i + 1;
  }
};

struct NameRuns {
  const Row* keys;
  const int32_t* starts;
  int64_t runs;
  int64_t* rows;

  int64_t threads() const { return runs; }
  MXREC_HOST_DEVICE void operator()(int64_t run) const { rows[run] = keys[starts[run]]; }
};

struct RunSums {
  const int32_t* run_of_term;
  const int32_t* starts;
  int64_t terms;
  int dim;
  float* values;   // [runs, dim]
  float* carries;  // [tiles, dim], written only for a tile that goes on with an earlier one's run
};

struct TermSources {
  const Term* terms;
  const float* shares;  // by position, or null
  const float* upstream;
  const int32_t* winners;  // or null
  float scale;
};

// A thread takes one pack of every term of one tile.
template <int kLanes, bool kMax>
struct SumTiles {
  RunSums sums;
  TermSources sources;

  int64_t threads() const { return Cell<kLanes>::Count(Tiles(sums.terms), sums.dim); }

  MXREC_HOST_DEVICE void operator()(int64_t thread) const {
    const auto [tile, column] = Cell<kLanes>(thread, sums.dim);
    const int64_t dim = sums.dim, begin = tile * kTile;
    const int size = sums.terms - begin < kTile ? sums.terms - begin : kTile;
    int32_t run = sums.run_of_term[begin];
    float* target = sums.starts[run] < begin ? sums.carries + tile * dim : sums.values + run * dim;
    Floats sum = Floats::Of(0);
    for (int first = 0; first < size; first += kInFlight) {
      Floats parts[kInFlight];
      int32_t runs[kInFlight];
      // Past the end it reads the last term again, which keeps branches out of the loads.
      MXREC_UNROLL for (int j = 0; j < kInFlight; ++j) {
        const int64_t i = begin + (first + j < size ? first + j : size - 1);
        runs[j] = sums.run_of_term[i];
        parts[j] = Part(sources.terms[i], column);
      }
      MXREC_UNROLL for (int j = 0; j < kInFlight; ++j) {
        if (runs[j] != run) {
          sum.To(target + column);
          run = runs[j];
          target = sums.values + run * dim;
          sum = Floats::Of(0);
        }
        if (first + j < size) sum += parts[j];
      }
    }
    sum.To(target + column);
  }

 private:
  using Floats = Pack<float, kLanes>;

  MXREC_HOST_DEVICE Floats Part(Term term, int column) const {
    const int64_t at = term.bag * int64_t{sums.dim} + column;
    const float share = !kMax && sources.shares != nullptr ? sources.shares[term.position] : 1;
    Floats part = Floats::From(sources.upstream + at);
    MXREC_UNROLL for (int l = 0; l < kLanes; ++l) part[l] *= sources.scale * share;
    if constexpr (kMax) {
      const auto winner = Pack<int32_t, kLanes>::From(sources.winners + at);
      MXREC_UNROLL for (int l = 0; l < kLanes; ++l) part[l] =
          winner[l] == term.position ? part[l] : 0;
    }
    return part;
  }
};

// One level of the tree. Before it, every stride-th carry of a run holds the sum of `stride`
// carries. The level that is left with one sum adds it to the row's gradient.
template <int kLanes>
struct AddCarries {
  RunSums sums;
  int64_t stride;

  int64_t threads() const { return Cell<kLanes>::Count(Tiles(sums.terms), sums.dim); }

  MXREC_HOST_DEVICE void operator()(int64_t thread) const {
    using Floats = Pack<float, kLanes>;
    const auto [tile, column] = Cell<kLanes>(thread, sums.dim);
    const int64_t dim = sums.dim, span = stride * kFanIn, run = sums.run_of_term[tile * kTile];
    const int64_t first = sums.starts[run] / kTile + 1,
                  end = (sums.starts[run + 1] - 1) / kTile + 1;
    const bool added_earlier = stride > 1 && end - first <= stride;
    if (tile < first || added_earlier || (tile - first) % span != 0) return;

    Floats sum = Floats::Of(0);
    const int64_t stop = end < tile + span ? end : tile + span;
    for (int64_t t = tile; t < stop; t += stride)
      sum += Floats::From(sums.carries + t * dim + column);
    if (end - first > span) return sum.To(sums.carries + tile * dim + column);
    sum += Floats::From(sums.values + run * dim + column);
    sum.To(sums.values + run * dim + column);
  }
};

struct DivideByFrequency {
  RunSums sums;
  int64_t runs;

  int64_t threads() const { return runs * sums.dim; }
  MXREC_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t run = i / sums.dim;
    const int32_t occurrences = sums.starts[run + 1] - sums.starts[run];
    if (occurrences > 1) sums.values[i] /= occurrences;
  }
};

}  // namespace mxrec::gpu
