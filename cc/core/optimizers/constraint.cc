#include "cc/core/optimizers/constraint.h"

namespace mxrec {

void Constraint::Apply(float* values, int dim) const {
  if (non_negative) {
    for (int i = 0; i < dim; ++i) values[i] = values[i] < 0 ? 0 : values[i];
  }
  if (!bounds_norm) return;
  const float norm = std::sqrt(SumOfSquares(values, dim));
  const float desired = rate * std::min(std::max(norm, min_norm), max_norm) + (1 - rate) * norm;
  const float factor = desired / (epsilon + norm);
  for (int i = 0; i < dim; ++i) values[i] *= factor;
}

}  // namespace mxrec
