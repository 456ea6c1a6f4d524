#pragma once

#include "cc/core/bags/bag_gradient.h"
#include "cc/core/base/buffer.h"
#include "cc/core/base/workers.h"
#include "cc/core/kernels/kernels.h"

namespace mxrec {

// One lookup's gradient, in the form in which a kernel can read the term of any id by itself.
class GradientTerms {
 public:
  // Borrows the gradient's arrays.
  GradientTerms(const BagGradient<float>& gradient, int dim, const Workers& workers);

  // The terms of the ids at these positions or, if `positions` is null, of the first `count`.
  Terms For(const uint32_t* targets, const uint32_t* positions, int64_t count) const {
    Terms terms = all_;
    terms.targets = targets;
    terms.positions = positions;
    terms.count = count;
    return terms;
  }

 private:
  Terms all_;
  Buffer<uint32_t> bags_;
  Buffer<float> coefficients_;
};

}  // namespace mxrec
