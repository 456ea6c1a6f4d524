// The hot loops, compiled from one source (kernels_inl.h) for each instruction set.
//
// They check nothing: callers hand them valid rows. Every set gives the same bits, except in the
// estimates of dot products.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <mutex>
#include <string>
#include <tuple>
#include <vector>

#include "cc/core/bags/bags.h"
#include "cc/core/base/element_types.h"
#include "cc/core/base/exact_sum.h"
#include "cc/core/base/for_each_where.h"
#include "cc/core/base/key_spot.h"
#include "cc/core/base/prefetch.h"
#include "cc/core/base/slab_array.h"
#include "cc/core/kernels/long_sums.h"
#include "cc/core/optimizers/constraint.h"
#include "cc/core/optimizers/gradient_transform.h"
#include "cc/core/optimizers/optimizers.h"

namespace mxrec {

// The bytes of rows that a loop has on their way: a quarter of this processor's first-level cache,
// where they have to fit beside the loop's other data.
extern const int64_t kBytesAhead;
extern const bool kIsIntel;
// The second level has room for twice as many.
inline constexpr int kMostPoolAhead = 128;
[[gnu::always_inline]] inline int PoolAhead(int64_t row_bytes, Cache cache) {
  const int rows =
      std::clamp<int64_t>(kBytesAhead / std::max<int64_t>(row_bytes, 1), 16, kMostPoolAhead / 2);
  return cache == Cache::kFirstLevel ? rows : 2 * rows;
}
// And along the rows of a joined output or its gradient, which lie too far apart for the
// processor's own prefetcher.
inline constexpr int kStridedAhead = 16;

// Reduces rows[splits[b]] to rows[splits[b + 1] - 1] into row b of `out`.
template <class T>
struct PoolJob {
  using A = Accumulator<T>;
  const T* const* rows;  // kMostPoolAhead more addresses follow the last, to be prefetched only
  const int32_t* splits;
  int32_t bags;
  int32_t dim;
  bool max;
  const A* weights;   // one a row, or null
  const A* divisors;  // one a bag, or null
  A* out;
  int64_t stride;    // from one row of `out` to the next
  int32_t* winners;  // [bags, dim] indices into `rows`, -1 in an empty bag; or null
};

// One term of a row's gradient: coefficient * upstream, in the columns where `winners` equals
// `position`, or in all columns when `winners` is null.
template <class A>
struct Source {
  const A* upstream;
  const int32_t* winners;
  A coefficient;
  int32_t position;
};

// Says that `row` takes source number `index`; or, in a list of runs, that the row's terms start
// at item number `index`.
struct Item {
  Row row;
  uint32_t index;
};

// Distinct rows with their terms. Run r covers items runs[r].index up to runs[r + 1].index.
template <class A>
struct Runs {
  const Item* runs;
  int64_t count;
  const Item* items;
  const Source<A>* sources;
  int32_t dim;
};

// A list of terms of one gradient. Each is a coefficient times one row of `upstream`, and belongs
// to a target: a row of a table, or a sum. With the defaults, term i is row i of `upstream`.
struct Terms {
  [[gnu::always_inline]] int64_t PositionOf(int64_t i) const {
    return positions != nullptr ? positions[i] - first_position : i;
  }
  [[gnu::always_inline]] int64_t BagAt(int64_t position) const {
    return bags != nullptr ? bags[position] : position * reciprocal >> shift;
  }
  [[gnu::always_inline]] const float* UpstreamOf(int64_t i) const {
    return upstream + BagAt(PositionOf(i)) * stride;
  }
  [[gnu::always_inline]] Source<float> operator[](int64_t i) const {
    const int64_t position = PositionOf(i), bag = BagAt(position);
    return {upstream + bag * stride, winners != nullptr ? winners + bag * dim : nullptr,
            coefficients != nullptr ? coefficients[has_coefficient_per_id ? position : bag] : scale,
            static_cast<int32_t>(position)};
  }

  const uint32_t* targets;
  int64_t count;
  int32_t dim;
  const float* upstream;
  int64_t stride;
  // Of each term's id, counted so that the gradient's first id has `first_position`.
  const uint32_t* positions = nullptr;
  uint32_t first_position = 0;
  // The bag of each id or, if that is null, a division by the bags' width.
  const uint32_t* bags = nullptr;
  uint64_t reciprocal = uint64_t{1} << 31;
  int shift = 31;
  // One for each id or each bag or, if that is null, `scale` for all.
  const float* coefficients = nullptr;
  bool has_coefficient_per_id = false;
  float scale = 1;
  const int32_t* winners = nullptr;  // as in BagGradient
};

// Some ids of a step. An array that a kernel writes in whole vectors has kSpareLanes more entries.
inline constexpr int kSpareLanes = 16;
struct RowsAndPositions {
  Row* rows;
  uint32_t* positions;
};

// The golden ratio spreads consecutive numbers evenly.
inline constexpr uint32_t kGolden = 0x9e3779b1;

// Replaces a row, or a vector of them, by its part of a step. Neighbouring rows may share a cache
// line, so 16 of them stay in one part.
template <class Rows>
[[gnu::always_inline]] inline void ToPart(Rows& rows, uint32_t parts) {
  rows = ((rows >> 4) * kGolden >> 16) * parts >> 16;
}

// Writes the ids that are alone with their row to the front of `to`. The others follow, each with
// the number of its row's sum in place of that row. Both kinds keep their order.
struct GroupJob {
  RowsAndPositions ids;  // is overwritten
  int64_t count;
  bool sums_all;  // whether even a row with one term is to have a sum
  uint64_t salt;
  RowsAndPositions to;
  Row* summed_rows;   // of each sum
  uint32_t* leaders;  // scratch, which ends up with each sum's number of terms
  uint32_t* slots;    // scratch, with 2^SlotBits(count) entries
};
struct Grouped {
  int64_t singles, sums;
};
[[gnu::always_inline]] inline int SlotBits(int64_t count) {
  return std::min(31, 64 - __builtin_clzll(count + 1));
}

// Finds the key of the row in a frame.
struct FrameKeys {
  [[gnu::always_inline]] const int64_t* At(Row frame) const {
    return keys.At<int64_t>(rows.slabs != nullptr ? *rows.At<Row>(frame) : frame);
  }
  SlabArray::View keys;
  SlabArray::View rows = {};  // of each frame, unless their numbers are the same
};

struct UpdateJob {
  Terms gradients;  // one for each of some distinct rows, and without winners
  const Optimizer* optimizer;
  float weight_decay;
  float learning_rate;
  SlabArray::View rows;
  SlabArray::View scalars;
  // Whether to leave a row as it was if the update would make any of it non-finite. A constraint
  // needs it.
  bool guarded;
  GradientTransform transform;
  Constraint constraint;
  // A row of 16-bit values needs `guarded`. It is widened, updated, and rounded by random bits that
  // follow from `rounding_seed` and its key.
  RowType type;
  FrameKeys keys;
  uint64_t rounding_seed;
  // Above 1, the gradient is a penalty's, and the update stands for that many. See repeat_inl.h.
  int64_t repeats = 1;
};

// Looks for each of at most kFindBlock keys in its home bucket of a KeyIndex.
inline constexpr int kFindBlock = 2048;
struct FindJob {
  const int64_t* keys;
  int count;
  uint64_t salt;
  int depth;
  KeyBucket* const* directory;
  Row* rows;
  const KeyBucket** homes;
  uint16_t* unsettled;  // the positions of the keys that may lie further on
};

// Estimates the dot products of rows with a panel of up to kDotQueries queries.
inline constexpr int kDotQueries = 64, kDotRowsAtOnce = 6, kDotAhead = 16;
struct DotJob {
  const float* const* rows;  // kDotAhead more addresses of rows follow the last
  int count;
  int dim;
  const float* panel;  // [dim, kDotQueries]
  int queries;
  // The next two have entries for `count` rows, rounded up to a multiple of kDotRowsAtOnce.
  const float* factors;  // by which each row's products are multiplied
  float* dots;           // [rows, kDotQueries]
  float* largest;        // for each query, at least the largest of its products
};

inline constexpr int kMaxTableDim = 8192;

template <class T>
using PoolKernel = void (*)(const PoolJob<T>&);
// Copies rows[i] to row i of `out`, which is all that bags of one id need. `rows` is as in PoolJob.
template <class T>
using GatherKernel = void (*)(const T* const* rows, int32_t count, int32_t dim, float* out,
                              int64_t stride);
// Writes the summed gradient of run r to row r of `out`.
template <class A>
using MergeKernel = void (*)(const Runs<A>&, A* out);

template <class Index>
using AddressKernel = bool (*)(const Index* indices, int64_t count, int64_t row_count,
                               const void* matrix, int64_t row_bytes, Row* rows,
                               const void** addresses);

struct Kernels {
  const char* name;
  Cache row_cache;  // where it prefetches rows to
  std::tuple<PoolKernel<float>, PoolKernel<double>, PoolKernel<Half>, PoolKernel<BFloat16>> pool;
  std::tuple<MergeKernel<float>, MergeKernel<double>> merge;
  std::tuple<GatherKernel<float>, GatherKernel<Half>, GatherKernel<BFloat16>> gather;
  // Writes the positions of one part's ids, which have rows, and returns how many they are. It
  // takes `selected_at_once` ids at a time.
  int64_t (*select)(const Row* rows, int64_t count, uint32_t part, uint32_t parts,
                    uint32_t* positions);
  uint32_t selected_at_once;
  Grouped (*group)(const GroupJob&);
  // Adds each term in turn to its target among the rows of `sums`.
  void (*scatter)(const Terms&, float* sums);
  // Returns whether every row was updated.
  bool (*update)(const UpdateJob&);
  // Adds the squared norm of each gradient that the job's rule would be given. Changes no row.
  void (*add_squares)(const UpdateJob&, ExactSum&);
  // Writes offset + scale * x for each of `count` columns of a stream. x is 24 random bits, as a
  // float in (0, 1).
  void (*uniform)(uint64_t stream, int count, float offset, float scale, float* out);
  // The largest magnitude among the values, or NaN if there is one.
  float (*largest)(const float* values, int64_t count);
  // It is kNoRow if any is, and 0 if there are none.
  Row (*last_row)(const Row* rows, int64_t count);
  // These round floats to the nearest value of a 16-bit type, and convert them back. `count` must
  // be positive. The first returns whether every result is finite.
  bool (*round_to_16_bits)(RowType type, const float* from, int count, uint16_t* to);
  void (*widen)(RowType type, const uint16_t* from, int count, float* to);
  // Returns how many keys are unsettled.
  int (*find)(const FindJob&);
  // Writes the address of each frame, or null for kNoRow. Returns how many are null.
  int64_t (*point)(SlabArray::View memory, const Row* frames, int64_t count,
                   const void** addresses);
  // Writes each index as a row, and as the address of that row in a matrix. Returns whether all are
  // below `row_count`.
  std::tuple<AddressKernel<int32_t>, AddressKernel<int64_t>> address;
  // Estimates each row's product with one query, and with itself. `rows` is as in DotJob.
  void (*dot_one)(const float* const* rows, int count, int dim, const float* query, float* dots,
                  float* squares);
  void (*dot_panel)(const DotJob&);

  bool all_within(const float* values, int64_t count, float limit) const {
    return largest(values, count) <= limit;
  }
  bool all_finite(const float* values, int64_t count) const {
    return all_within(values, count, std::numeric_limits<float>::max());
  }
};

// The sets that this processor can run, fastest first.
std::vector<const Kernels*> SupportedKernels();

// The set in use: the one that the environment variable MXREC_ISA names, or else the fastest.
const Kernels& ActiveKernels();

// Adds up Kernels::add_squares over jobs that any threads run.
class SquareSum {
 public:
  void Add(const UpdateJob& job);
  double value() const { return total_.value(); }

 private:
  ExactSum total_;
  std::mutex mutex_;
};

// For tests.
void ForceKernels(const Kernels& kernels);

}  // namespace mxrec
