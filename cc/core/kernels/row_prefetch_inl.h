// The cache that a set of kernels fetches rows into. See kernels_inl.h for how it is included.
#pragma once

#include "cc/core/base/prefetch.h"

namespace mxrec {
namespace {

// Through the second level, a Zen 4 EPYC reads a large table's rows about 40% sooner, an Emerald
// Rapids Xeon 15%, and a Zen 3 or Zen 5 EPYC no sooner. The Xeon reads a table that fits in cache
// up to 5% later.
#ifdef MXREC_ROWS_TO_SECOND_LEVEL
inline constexpr Cache kRowCache = Cache::kSecondLevel;
#else
inline constexpr Cache kRowCache = Cache::kFirstLevel;
#endif

}  // namespace
}  // namespace mxrec
