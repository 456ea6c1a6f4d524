// kernels_inl.h, compiled for the instruction sets that the string MXREC_TARGET lists.
#pragma once

#include <immintrin.h>

#include <cstring>

#include "cc/core/kernels/kernels.h"

// GCC expands no macro in a #pragma line, so the line is built by one.
#define MXREC_PRAGMA(text) _Pragma(#text)
#define MXREC_GCC_TARGET(sets) MXREC_PRAGMA(GCC target(sets))

// Everything shared with other files is included above, so none of it is compiled for this target.
#ifdef __clang__
#pragma clang attribute push(__attribute__((target(MXREC_TARGET))), apply_to = function)
#else
#pragma GCC push_options
MXREC_GCC_TARGET(MXREC_TARGET)
#endif
#include "cc/core/kernels/kernels_inl.h"
#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif
