#ifdef __x86_64__

#define MXREC_AVX2
#define MXREC_TARGET "avx2,f16c,fma,bmi,bmi2"
#include "cc/core/kernels/target_inl.h"

namespace mxrec {
extern constexpr Kernels kAvx2Kernels = MakeKernels<32>("avx2");
}  // namespace mxrec

#endif
