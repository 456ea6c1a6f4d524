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

#include "cc/core/bags/bag_gradient.h"
#include "cc/core/bags/bags.h"
#include "cc/core/base/element_types.h"
#include "cc/core/base/exact_sum.h"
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
inline constexpr int kMostPoolAhead = 64;
[[gnu::always_inline]] inline int PoolAhead(int64_t row_bytes) {
  return std::clamp<int64_t>(kBytesAhead / std::max<int64_t>(row_bytes, 1), 16, kMostPoolAhead);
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

// Finds the key of the row in a frame.
struct FrameKeys {
  [[gnu::always_inline]] const int64_t* At(Row frame) const {
    return keys.At<int64_t>(rows.slabs != nullptr ? *rows.At<Row>(frame) : frame);
  }
  SlabArray::View keys;
  SlabArray::View rows = {};  // of each frame, unless their numbers are the same
};

struct UpdateJob {
  Runs<float> runs;
  // Unless null, the terms are summed already: run r's gradient is row runs[r].index of these.
  const float* sums;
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
  std::tuple<PoolKernel<float>, PoolKernel<double>, PoolKernel<Half>, PoolKernel<BFloat16>> pool;
  std::tuple<MergeKernel<float>, MergeKernel<double>> merge;
  std::tuple<GatherKernel<float>, GatherKernel<Half>, GatherKernel<BFloat16>> gather;
  // Adds the term of the id at position i to row numbers[i] of `sums`, in the order of the ids.
  void (*scatter)(const BagGradient<float>&, const uint32_t* numbers, int dim, float* sums);
  // Returns whether every row was updated.
  bool (*update)(const UpdateJob&);
  // Adds the squared norm of each gradient that the job's rule would be given. Changes no row.
  void (*add_squares)(const UpdateJob&, ExactSum&);
  // Writes offset + scale * x for each of `count` columns of a stream. x is 24 random bits, as a
  // float in (0, 1).
  void (*uniform)(uint64_t stream, int count, float offset, float scale, float* out);
  // The largest magnitude among the values, or NaN if there is one.
  float (*largest)(const float* values, int64_t count);
  // Whether any is kNoRow.
  bool (*any_rowless)(const Row* rows, int64_t count);
  // These round floats to the nearest value of a 16-bit type, and convert them back. `count` must
  // be positive. The first returns whether every result is finite.
  bool (*round_to_16_bits)(RowType type, const float* from, int count, uint16_t* to);
  void (*widen)(RowType type, const uint16_t* from, int count, float* to);
  // Returns how many keys are unsettled.
  int (*find)(const FindJob&);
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
