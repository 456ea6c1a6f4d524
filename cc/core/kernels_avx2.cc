#ifdef __x86_64__

#include <cstring>

#include "cc/core/kernels.h"

// Everything shared with other files is included above, so none of it is compiled for this target.
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2")
#endif
#include "cc/core/kernels_inl.h"
#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

namespace mxrec {
extern constexpr Kernels kAvx2Kernels = MakeKernels<32>("avx2");
}  // namespace mxrec

#endif
