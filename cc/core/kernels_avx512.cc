#ifdef __x86_64__

#include "cc/core/avx512_inl.h"

namespace mxrec {
extern constexpr Kernels kAvx512Kernels = MakeKernels<64>("avx512");
}  // namespace mxrec

#endif
