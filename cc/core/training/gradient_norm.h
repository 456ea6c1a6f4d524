#pragma once

#include <vector>

#include "cc/core/table/table.h"

namespace mxrec {

// The squared norm of some lookups' gradients, summed by key. It reads no row, so it holds for keys
// of any rank. Unlike Table::SquaredNorm, it counts keys that await admission, and no regularizer.
double SquaredNormByKey(const Table& table, const std::vector<KeyGradient>& lookups,
                        const Workers& workers);

}  // namespace mxrec
