// What can be told of a Pool call's gradient without summing it by row. For that, see row_groups.h
// and row_sums.h.
#pragma once

#include "cc/core/bags/bag_gradient.h"
#include "cc/core/base/workers.h"

namespace mxrec {

// Whether everything that would reach a row is finite.
bool IsFinite(const BagGradient<float>& gradient, int dim);

// Whether every term, and the factor that it is made with, is at most `limit` in magnitude. It may
// say no where they are.
bool TermsAreWithin(const BagGradient<float>& gradient, int dim, float limit,
                    const Workers& workers);

// Writes the gradient of each id's weight. `gathered` is what Pool read, so the result holds even
// if the rows have been updated since.
template <class A>
void WeightsGradient(const BagGradient<A>& gradient, const A* gathered, int dim, A* out,
                     const Workers& workers);

}  // namespace mxrec
