// The kernels that sum a gradient by row, in the order that they run. kernels.h says what a kernel
// is.
//
// Each id gives its row one *term*. A stable sort brings a row's terms together into a *run*. So
// that a hot row is summed by many threads, the sorted list is cut into *blocks* of kFanIn terms,
// those into blocks of kFanIn blocks, and so on, and every block that lies within one run is summed
// beforehand. A run is then a few blocks of each level and a few terms. No addition is atomic, so
// the order of every sum depends on the input alone.
#pragma once

#include "cc/core/bags/bag_gradient.h"
#include "cc/core/cuda/pack.h"

namespace mxrec::gpu {

inline constexpr int kFanIn = 32;

struct alignas(kPackBytes) Term {
  const float* upstream;
  float coefficient;
  int32_t number;  // its place before the sort
};

// Under Mode::kMax a term counts only in the columns where `winners` equals `position`.
struct Contest {
  const int32_t* winners;  // null in other modes
  int32_t position;
};

// What the host must know to go on. It starts as zeros.
struct Census {
  int32_t stray;  // whether a row is past the last
  int32_t runs;
  int32_t terms;       // without padding
  int32_t any_blocks;  // whether a block lies within one run
};

// Lists the terms of one lookup, from place `first` on. Padding takes the key `row_count`, which
// sorts last and needs fewer bits than kLeftOut.
struct ListTerms {
  BagGradient<float> gradient;  // with a stride
  int dim;
  const float* divisors;  // or null
  Row row_count;
  int32_t first;
  Row* keys;
  int32_t* numbers;
  Term* terms;
  Contest* contests;  // null unless some lookup has winners
  Census* census;

  int64_t count() const { return gradient.reduction.bags.ids(); }
  MXREC_HOST_DEVICE void operator()(int64_t i) const {
    const Row row = gradient.rows[i];
    const int64_t bag = gradient.reduction.bags.BagOf(i);
    const int32_t number = first + i;
    if (row >= row_count && row != kLeftOut) census->stray = 1;
    keys[number] = row < row_count ? row : row_count;
    numbers[number] = number;
    const float share = ShareOf(gradient.reduction, i, divisors ? divisors[bag] : 1.0f);
    terms[number] = {gradient.upstream + bag * gradient.stride, gradient.scale * share, number};
    if (contests == nullptr) return;
    contests[number] = {gradient.winners != nullptr ? gradient.winners + bag * dim : nullptr,
                        static_cast<int32_t>(i)};
  }
};

// Puts the terms in the order of the keys. The running sum of the marks numbers their runs.
struct MarkRuns {
  const Row* keys;
  const int32_t* numbers;
  const Term* terms;
  int64_t ids;
  Term* sorted_terms;
  int32_t* marks;

  int64_t count() const { return ids; }
  MXREC_HOST_DEVICE void operator()(int64_t i) const {
    sorted_terms[i] = terms[numbers[i]];
    marks[i] = i > 0 && keys[i] != keys[i - 1];
  }
};

// Run r has the terms from its own `start` up to that of run r + 1.
struct alignas(8) Run {
  int32_t start;
  Row row;
};

struct FindRuns {
  const Row* keys;
  const int32_t* run_of_term;
  int64_t ids;
  Row row_count;
  Run* runs;
  Census* census;

  int64_t count() const { return ids; }
  MXREC_HOST_DEVICE void operator()(int64_t i) const {
    const Row row = keys[i];
    if (row == row_count) return;
    const int32_t run = run_of_term[i], at = i;
    if (i == 0 || keys[i - 1] != row) runs[run] = {at, row};
    if (i % kFanIn == 0 && i + kFanIn <= ids && keys[i + kFanIn - 1] == row) census->any_blocks = 1;
    if (i + 1 < ids && keys[i + 1] != row_count) return;
    runs[run + 1] = {at + 1, kNoRow};
    census->runs = run + 1;
    census->terms = at + 1;
  }
};

// The sorted terms, from which any thread can have a pack of any run's sum.
struct RunSums {
  template <int kLanes>
  MXREC_HOST_DEVICE Floats<kLanes> Sum(int64_t run, int column) const {
    Stretch rest{runs[run].start, runs[run + 1].start};
    Floats<kLanes> sum = Floats<kLanes>::Of(0);
    AddTerms(rest.TakeEnds(), column, sum);
    const float* level = blocks;
    for (int32_t size = term_count / kFanIn; rest.begin < rest.end; size /= kFanIn) {
      AddBlocks(level, rest.TakeEnds(), column, sum);
      level += size * int64_t{dim};
    }
    return sum;
  }

  // `size` terms or blocks from `first` on, with a gap after the first `before` of them.
  struct Ends {
    MXREC_HOST_DEVICE int32_t operator[](int i) const { return first + i + (i < before ? 0 : gap); }
    int32_t first, size, before = 0, gap = 0;
  };

  template <int kLanes>
  MXREC_HOST_DEVICE void AddTerms(Ends ends, int column, Floats<kLanes>& sum) const {
    Add(ends, sum, [&](int32_t at) { return Part<kLanes>(terms[at], column); });
  }
  template <int kLanes>
  MXREC_HOST_DEVICE void AddBlocks(const float* level, Ends ends, int column,
                                   Floats<kLanes>& sum) const {
    Add(ends, sum,
        [&](int32_t at) { return Floats<kLanes>::From(level + at * int64_t{dim} + column); });
  }

  const Run* runs = nullptr;
  int32_t run_count = 0, term_count = 0;
  const Term* terms = nullptr;
  const Contest* contests = nullptr;
  float* blocks = nullptr;  // a row for each block of the first level, then of the second...
  int dim = 0;

 private:
  struct Stretch {
    // Returns what fills no block of the next level, and becomes the blocks that the rest fills.
    MXREC_HOST_DEVICE Ends TakeEnds() {
      const int32_t low = (begin + uint32_t{kFanIn - 1}) / kFanIn, high = end / kFanIn;
      const int32_t gap = low < high ? (high - low) * kFanIn : 0;
      const Ends ends{begin, end - begin - gap, -begin & (kFanIn - 1), gap};
      begin = low, end = high;
      return ends;
    }
    int32_t begin, end;
  };

  template <int kLanes, class Read>
  static MXREC_HOST_DEVICE void Add(Ends ends, Floats<kLanes>& sum, const Read& read) {
    const int grouped = ends.size & -kInFlight;
    MXREC_UNROLL_BY(1) for (int i = 0; i < grouped; i += kInFlight) {
      Floats<kLanes> parts[kInFlight];
      MXREC_UNROLL for (int j = 0; j < kInFlight; ++j) parts[j] = read(ends[i + j]);
      MXREC_UNROLL for (int j = 0; j < kInFlight; ++j) sum += parts[j];
    }
    MXREC_UNROLL_BY(1) for (int i = grouped; i < ends.size; ++i) sum += read(ends[i]);
  }

  template <int kLanes>
  MXREC_HOST_DEVICE Floats<kLanes> Part(const Term term, int column) const {
    Floats<kLanes> part = Floats<kLanes>::From(term.upstream + column);
    MXREC_UNROLL for (int l = 0; l < kLanes; ++l) part[l] *= term.coefficient;
    if (contests == nullptr || contests[term.number].winners == nullptr) return part;
    const Contest contest = contests[term.number];
    const auto winner = Pack<int32_t, kLanes>::From(contest.winners + column);
    MXREC_UNROLL for (int l = 0; l < kLanes; ++l) {
      part[l] = winner[l] == contest.position ? part[l] : 0;
    }
    return part;
  }
};

// Sums the blocks of one level that lie within one run. Each has `span` terms.
template <int kLanes>
struct SumBlocks {
  RunSums sums;
  const Row* keys;
  int64_t span;
  const float* below;  // the level before, or null
  float* level;

  int64_t count() const { return Cell<kLanes>::Count(sums.term_count / span, sums.dim); }

  MXREC_HOST_DEVICE void operator()(int64_t thread) const {
    const auto [block, column] = Cell<kLanes>(thread, sums.dim);
    if (keys[block * span] != keys[(block + 1) * span - 1]) return;
    const RunSums::Ends parts{static_cast<int32_t>(block * kFanIn), kFanIn};
    Floats<kLanes> sum = Floats<kLanes>::Of(0);
    below == nullptr ? sums.AddTerms(parts, column, sum)
                     : sums.AddBlocks(below, parts, column, sum);
    sum.To(level + block * sums.dim + column);
  }
};

// These two write a matrix's gradient: each run's sum, and its row.
template <int kLanes>
struct WriteSums {
  RunSums sums;
  bool by_frequency;
  float* values;

  int64_t count() const { return Cell<kLanes>::Count(sums.run_count, sums.dim); }

  MXREC_HOST_DEVICE void operator()(int64_t thread) const {
    const auto [run, column] = Cell<kLanes>(thread, sums.dim);
    Floats<kLanes> sum = sums.Sum<kLanes>(run, column);
    if (by_frequency) {
      const int32_t occurrences = sums.runs[run + 1].start - sums.runs[run].start;
      MXREC_UNROLL for (int l = 0; l < kLanes; ++l) sum[l] /= occurrences;
    }
    sum.To(values + run * sums.dim + column);
  }
};

struct NameRuns {
  RunSums sums;
  int64_t* rows;

  int64_t count() const { return sums.run_count; }
  MXREC_HOST_DEVICE void operator()(int64_t run) const { rows[run] = sums.runs[run].row; }
};

}  // namespace mxrec::gpu
