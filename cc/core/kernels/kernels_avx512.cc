#if defined(__x86_64__) && !defined(MXREC_WITHOUT_AVX512)

#define MXREC_AVX512
#define MXREC_TARGET "avx512f,avx512bw,avx512dq,avx512vl,f16c,fma,bmi,bmi2"
#include "cc/core/kernels/target_inl.h"

namespace mxrec {
extern constexpr Kernels kAvx512Kernels = MakeKernels<64>("avx512");
}  // namespace mxrec

#endif
