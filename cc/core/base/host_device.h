#pragma once

// Marks a function that GPU threads call too.
#ifdef __CUDACC__
#define MXREC_HOST_DEVICE __host__ __device__
#else
#define MXREC_HOST_DEVICE
#endif

// The same for one in a hot loop, which must be compiled for the instruction set of its caller.
#define MXREC_HOT [[gnu::always_inline]] MXREC_HOST_DEVICE
