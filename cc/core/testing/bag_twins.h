// Bag reductions and their gradients, straight from the definitions: scalar, and in double.
#pragma once

#include <map>
#include <vector>

#include "cc/core/base/element_types.h"
#include "cc/core/testing/batch.h"
#include "cc/core/testing/numbers.h"

namespace mxrec::testing {

inline double ValueOf(double x) { return x; }
double ValueOf(Half x);
double ValueOf(BFloat16 x);

// [ids, dim]: each id's row of the matrix, and zeros for padding.
template <class T>
Numbers GatherTwin(const Batch& batch, const std::vector<T>& matrix, int dim) {
  Numbers gathered(batch.size() * dim);
  for (int64_t i = 0; i < batch.size(); ++i) {
    if (batch.IsPadding(i)) continue;
    for (int d = 0; d < dim; ++d) gathered[i * dim + d] = ValueOf(matrix[batch.ids[i] * dim + d]);
  }
  return gathered;
}

struct Pooled {
  Numbers out;
  std::vector<int32_t> winners;  // max only
};
Pooled PoolTwin(const Batch& batch, const Numbers& gathered, int dim);

// Adds `scale` times the gradient of each id but padding to sums[id].
void AddGradientTwin(const Batch& batch, const std::vector<int32_t>& winners,
                     const Numbers& upstream, int dim, double scale,
                     std::map<int64_t, Numbers>& sums);

// Each row's number and then its sum, in the order of the rows.
Numbers Flatten(const std::map<int64_t, Numbers>& sums);

// By central differences, so that it shares no algebra with the code under test.
Numbers WeightsGradientTwin(const Batch& batch, const Numbers& gathered, const Numbers& upstream,
                            int dim);

}  // namespace mxrec::testing
