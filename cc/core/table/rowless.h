#pragma once

#include "cc/core/bags/bags.h"
#include "cc/core/base/for_each_where.h"

namespace mxrec {

// Calls use(i) for each i in [begin, end) whose row is kNoRow, in order. `use` may change that row.
template <class Use>
void ForEachRowless(const Row* rows, int64_t begin, int64_t end, const Use& use) {
  ForEachWhere(begin, end, [rows](int64_t i) { return rows[i] == kNoRow; }, use);
}

}  // namespace mxrec
