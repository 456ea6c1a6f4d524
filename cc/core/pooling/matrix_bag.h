// Bag reduction over an ordinary row-major matrix, and its gradient.
#pragma once

#include <algorithm>
#include <functional>

#include "cc/core/bags/bag_gradient.h"
#include "cc/core/bags/bag_rules.h"
#include "cc/core/base/error.h"
#include "cc/core/base/prefetch.h"
#include "cc/core/kernels/kernels.h"
#include "cc/core/pooling/pool.h"

namespace mxrec {

template <class T>
struct Matrix {
  const T* values;
  int64_t rows;
  int dim;
};

inline void CheckRowCount(int64_t rows) {
  if (rows <= kMaxRows) return;
  FailInvalid("weight has ", rows, " rows, but at most ", kMaxRows,
              " are supported. Split the matrix.");
}

// Some index is outside the matrix. Names the first, so that the message does not depend on which
// thread met one.
template <class Index>
[[noreturn, gnu::cold]] void FailOutside(const Index* indices, int64_t size, int64_t rows) {
  int64_t bad = 0;
  while (bad + 1 < size && !IsOutside(indices[bad], rows)) ++bad;
  FailInvalid("indices[", bad, "] is ", indices[bad], ", but weight has ", rows,
              " rows. Use indices in [0, ", rows, ").");
}

// `padding` is the row that bags leave out, or -1.
template <class T, class Index>
void PoolMatrix(const Matrix<T>& matrix, const Index* indices, int64_t padding,
                const Reduction<Accumulator<T>>& reduction,
                const PoolOutputs<Accumulator<T>>& outputs, const Workers& workers) {
  CheckRowCount(matrix.rows);
  const Resolver<T> resolve = [&](Resolving<T>& range) {
    const Index* const ids = indices + range.begin;
    const int64_t size = range.size, left_out = padding;
    const T** const addresses = range.addresses;
    Row* const rows = range.rows;
    PrefetchBytes(ids, std::min<int64_t>(size, RowsPerTask(0)) * sizeof(Index));
    const auto address = std::get<AddressKernel<Index>>(ActiveKernels().address);
    if (!address(ids, size, matrix.rows, matrix.values, matrix.dim * sizeof(T), rows,
                 reinterpret_cast<const void**>(addresses))) {
      FailOutside(indices, range.begin + size, matrix.rows);
    }
    bool gaps = false;
    for (int64_t i = 0; left_out >= 0 && i < size; ++i) {
      // Arithmetic, not a branch: padding falls where no predictor can guess it.
      const uint64_t keep = -static_cast<uint64_t>(ids[i] != left_out);
      addresses[i] = reinterpret_cast<const T*>(reinterpret_cast<uintptr_t>(addresses[i]) & keep);
      rows[i] = (rows[i] & keep) | (kLeftOut & ~keep);
      gaps |= keep == 0;
    }
    return gaps;
  };
  Pool(reduction, matrix.dim, resolve, outputs, workers);
}

template <class A>
struct RowSlices {
  int64_t* rows;  // [count]
  A* values;      // [count, dim]
};

// Gives each row that takes a gradient once, in arrays from allocate(count). `by_frequency`
// divides a row's gradient by the number of its occurrences.
template <class A>
void MatrixGradient(const BagGradient<A>& gradient, int64_t rows, int dim, bool by_frequency,
                    const std::function<RowSlices<A>(int64_t)>& allocate, const Workers& workers);

// Describes the bags of a finished call: each id's bag, each bag's size without padding and, for
// `winners` that are not null, each output value's row.
void DescribeBags(const Bags& bags, const Row* rows, const int32_t* winners, int dim,
                  int64_t* bag_of_id, int64_t* bag_sizes, int64_t* winning_rows);

}  // namespace mxrec
