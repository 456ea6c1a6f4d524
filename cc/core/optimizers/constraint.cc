#include "cc/core/optimizers/constraint.h"

namespace mxrec {

void Constraint::Apply(float* values, int dim) const {
  if (non_negative)
    std::transform(values, values + dim, values, [*this](float x) { return Clamped(x); });
  if (!bounds_norm) return;
  const float factor = Factor(SumOfSquares(values, dim));
  for (int i = 0; i < dim; ++i) values[i] *= factor;
}

}  // namespace mxrec
