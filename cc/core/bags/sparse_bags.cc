#include "cc/core/bags/sparse_bags.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "cc/core/bags/bags.h"
#include "cc/core/base/error.h"

namespace mxrec {

int64_t CountSparseBags(const int64_t* shape, int bag_axes) {
  int64_t bags = 1;
  for (int axis = 0; axis < bag_axes; ++axis) {
    if (shape[axis] < 0 || __builtin_mul_overflow(bags, shape[axis], &bags) || bags > kMaxIds) {
      FailInvalid("The sparse ids have dense_shape[", axis, "] = ", shape[axis], ", but one call ",
                  "gives 0 to ", kMaxIds, " output rows. Use a combiner or a smaller batch.");
    }
  }
  return bags;
}

void SortIntoBags(const int64_t* coordinates, int64_t count, const int64_t* shape, int rank,
                  int bag_axes, int64_t* offsets, int64_t* order) {
  const int64_t bags = CountSparseBags(shape, bag_axes);
  std::vector<int32_t> bag_of(count);
  std::fill_n(offsets, bags + 1, 0);
  for (int64_t i = 0; i < count; ++i) {
    int64_t bag = 0;
    for (int axis = 0; axis < rank; ++axis) {
      const int64_t at = coordinates[i * rank + axis];
      if (at < 0 || at >= shape[axis]) {
        FailInvalid("The sparse ids have indices[", i, ", ", axis, "] = ", at, ", outside [0, ",
                    shape[axis], "). Correct the indices or dense_shape.");
      }
      if (axis < bag_axes) bag = bag * shape[axis] + at;
    }
    bag_of[i] = bag;
    ++offsets[bag];
  }
  // Each offset becomes its bag's end, then walks back to the start as the bag fills.
  std::partial_sum(offsets, offsets + bags + 1, offsets);
  for (int64_t i = count - 1; i >= 0; --i) order[--offsets[bag_of[i]]] = i;
}

}  // namespace mxrec
