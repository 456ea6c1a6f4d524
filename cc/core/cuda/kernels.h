// Every kernel that a Device can launch.
//
// A kernel is a struct of arguments whose operator() is the work of one thread, called once for
// each number below threads(). No thread reads what another of its launch writes, and no two write
// the same place, but to raise a flag. So a loop on the CPU, in any order, does what a GPU does.
#pragma once

#include <variant>

#include "cc/core/cuda/forward_kernels.h"
#include "cc/core/cuda/gradient_kernels.h"
#include "cc/core/cuda/weights_kernels.h"

namespace mxrec::gpu {

// Rows are read in full packs where their width and address allow it, else a value at a time.
using AnyKernel =
    std::variant<ResolveIndices<int32_t>, ResolveIndices<int64_t>, FindDivisors,
                 PoolRows<float, 4, false>, PoolRows<float, 4, true>, PoolRows<float, 1, false>,
                 PoolRows<float, 1, true>, PoolRows<Half, 8, false>, PoolRows<Half, 8, true>,
                 PoolRows<Half, 1, false>, PoolRows<Half, 1, true>, PoolRows<BFloat16, 8, false>,
                 PoolRows<BFloat16, 8, true>, PoolRows<BFloat16, 1, false>,
                 PoolRows<BFloat16, 1, true>, Describe, ListTerms, MarkRuns, FindRuns, NameRuns,
                 SumTiles<4, false>, SumTiles<4, true>, SumTiles<1, false>, SumTiles<1, true>,
                 AddCarries<4>, AddCarries<1>, DivideByFrequency, PartialDots<4>, PartialDots<1>,
                 FinishWeightsGradient>;

}  // namespace mxrec::gpu
