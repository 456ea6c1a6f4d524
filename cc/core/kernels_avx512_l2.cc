#ifdef __x86_64__

#define MXREC_ROWS_TO_SECOND_LEVEL
#include "cc/core/avx512_inl.h"

namespace mxrec {
extern constexpr Kernels kAvx512L2Kernels = MakeKernels<64>("avx512-l2");
}  // namespace mxrec

#endif
