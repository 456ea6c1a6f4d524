// The forward pass that matrices and tables share. They differ only in how an id finds its row.
#pragma once

#include <functional>
#include <vector>

#include "cc/core/bags/bags.h"
#include "cc/core/base/buffer.h"
#include "cc/core/base/element_types.h"
#include "cc/core/base/workers.h"

namespace mxrec {

// All but `out` serve a gradient, and cost nothing when null.
template <class A>
struct PoolOutputs {
  A* out = nullptr;            // [bags, dim]
  Row* rows = nullptr;         // [ids]
  int32_t* winners = nullptr;  // [bags, dim], max only: the winning id's position, or -1
  A* gathered = nullptr;       // [ids, dim]: each id's values as they were read; zeros for padding
  int64_t stride = 0;          // from one row of `out` to the next, if not dim
};

// A range of ids to be resolved. Entry 0 of both arrays is for the id at position `begin`.
template <class T>
struct Resolving {
  int64_t begin;
  int64_t size;
  const T** addresses;  // null for an id that adds nothing to its bag, and whose row is kLeftOut
  Row* rows;
  std::vector<Buffer<T>> kept = {};

  // A home, until the range has been reduced, for values that are not in RAM elsewhere.
  T* Keep(int64_t count) { return kept.emplace_back(Uninitialized<T>(count)).get(); }
};

// Fills a range's addresses and rows, and returns whether any address is null. Called from many
// threads at once.
template <class T>
using Resolver = std::function<bool(Resolving<T>&)>;

template <class T>
void Pool(const Reduction<Accumulator<T>>& reduction, int dim, const Resolver<T>& resolve,
          const PoolOutputs<Accumulator<T>>& outputs, const Workers& workers);

}  // namespace mxrec
