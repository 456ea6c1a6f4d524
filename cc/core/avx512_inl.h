// kernels_inl.h under the AVX-512 target.
#pragma once

#include <cstring>

#include "cc/core/kernels.h"

// Everything shared with other files is included above, so none of it is compiled for this target.
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl"))), \
                             apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl")
#endif
#include "cc/core/kernels_inl.h"
#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif
