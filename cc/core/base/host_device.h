#pragma once

// Marks a function that GPU threads call too.
#ifdef __CUDACC__
#define MXREC_HOST_DEVICE __host__ __device__
#else
#define MXREC_HOST_DEVICE
#endif
