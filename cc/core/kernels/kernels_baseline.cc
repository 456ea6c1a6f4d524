// SSE2 on x86-64, NEON on Arm.
#include "cc/core/kernels/kernels_inl.h"

namespace mxrec {
extern constexpr Kernels kBaselineKernels = MakeKernels<16>("baseline");
}  // namespace mxrec
