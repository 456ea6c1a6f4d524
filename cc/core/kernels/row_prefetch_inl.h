// The cache that a set of kernels fetches rows into. See kernels_inl.h for how it is included.
#pragma once

#include "cc/core/base/prefetch.h"

namespace mxrec {
namespace {

// An Emerald Rapids Xeon reads a large table's rows about 15% sooner through its second level, and
// those of a table that fits in cache up to 5% later. A Zen 5 EPYC gains nothing from it.
#ifdef MXREC_ROWS_TO_SECOND_LEVEL
inline constexpr Cache kRowCache = Cache::kSecondLevel;
#else
inline constexpr Cache kRowCache = Cache::kFirstLevel;
#endif

}  // namespace
}  // namespace mxrec
